"""Generates text from a small pretrained model through a paged cache, on the GPU if there is one.

    pip install transformers
    python examples/generate_paged.py

Each step is one packed batch: long prompts go in chunks, beside the sequences that are already decoding. A
sequence takes a page when it needs one. At the end the tokens are compared with those of the stock model.
"""

import argparse
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import foveal

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):",
    "The fovea is a small pit at the centre of the retina, where the cones are packed most closely. It is "
    "responsible for sharp vision, which people need for reading and for driving. Around it,",
)
PAGE_SIZE, CHUNK = 16, 12


@dataclass
class Request:
    tokens: list[int]
    end: int  # the length at which it stops
    cached: int = 0  # the tokens whose keys and values are in the cache
    pages: list[int] = field(default_factory=list)


class Server:
    """Runs a model of the Llama family, with its own weights and layers but for attention."""

    def __init__(self, model: Any, pages: int) -> None:
        self.model, config = model, model.config
        shape = (config.num_hidden_layers, 2, pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
        self.caches = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.free_pages = list(range(pages))
        positions = torch.arange(pages * PAGE_SIZE, device=model.device)
        # The model gives each angle twice.
        self.cos, self.sin = (
            x[0].chunk(2, -1)[0] for x in model.model.rotary_emb(self.caches, positions[None])
        )

    def ints(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)

    def step(self, requests: list[Request]) -> None:
        chunks = [request.tokens[request.cached :][:CHUNK] for request in requests]
        for request, chunk in zip(requests, chunks, strict=True):
            while len(request.pages) * PAGE_SIZE < request.cached + len(chunk):
                request.pages.append(self.free_pages.pop())
        width = max(len(request.pages) for request in requests)
        table = self.ints([request.pages + [-1] * (width - len(request.pages)) for request in requests])
        lens = self.ints([request.cached for request in requests])
        boundaries = self.ints([0, *accumulate(map(len, chunks))])

        body = self.model.model
        x = body.embed_tokens(self.ints([token for chunk in chunks for token in chunk]))
        for layer, (k_cache, v_cache) in zip(body.layers, self.caches, strict=True):
            block, normed = layer.self_attn, layer.input_layernorm(x)
            projections = (block.q_proj, block.k_proj, block.v_proj)
            q, k, v = (project(normed).unflatten(-1, (-1, block.head_dim)) for project in projections)
            out = foveal.attention_with_cache(
                q, k_cache, v_cache, lens, new_k=k, new_v=v, page_table=table, cu_seqlens_q=boundaries,
                rotary_cos=self.cos, rotary_sin=self.sin, causal=True,
            )  # fmt: skip
            x = x + block.o_proj(out.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        best = self.model.lm_head(body.norm(x[boundaries[1:] - 1])).argmax(-1).tolist()

        for request, chunk, token in zip(requests, chunks, best, strict=True):
            request.cached += len(chunk)
            if request.cached == len(request.tokens):
                request.tokens.append(token)
            if len(request.tokens) == request.end:
                self.free_pages += request.pages


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=20, help="to generate for each prompt")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        default="float32",
        help="16 bits are much faster on a GPU, but rounding may then choose another token",
    )
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype))
    if model.config.model_type != "llama":
        parser.error(f"--model is a {model.config.model_type}; this example runs the Llama family")
    model.to(arguments.device)

    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    requests = [Request(list(prompt), len(prompt) + arguments.tokens) for prompt in prompts]
    server = Server(model, pages=sum(request.end // PAGE_SIZE + 1 for request in requests))
    while running := [request for request in requests if len(request.tokens) < request.end]:
        server.step(running)

    for prompt, request in zip(prompts, requests, strict=True):
        ids = torch.tensor([prompt], device=model.device)
        stock = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=arguments.tokens,
            do_sample=False,
            eos_token_id=None,
        )
        print(tokenizer.decode(request.tokens))
        verdict = "the same as" if stock[0].tolist() == request.tokens else "NOT"
        print(f"--> {verdict} the stock model's tokens\n")


if __name__ == "__main__":
    main()
