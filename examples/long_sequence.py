"""One training step of an attention layer on a sequence that is split among ranks, checked on one device.

torchrun --standalone --nproc-per-node 2 examples/long_sequence.py
"""

import argparse
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import foveal

HEADS, DIM = 12, 64


def loss_of(layer: torch.nn.Linear, x: torch.Tensor, attention: Callable[..., torch.Tensor]) -> torch.Tensor:
    q, k, v = layer(x).unflatten(-1, (3, HEADS, DIM)).unbind(2)
    return attention(q, k, v, causal=True, dropout=0.1, seed=7).float().square().sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=1001)
    given = parser.parse_args()
    if given.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if given.device == "cuda" else "gloo")

    torch.manual_seed(0)  # every rank has the same weights, and reads the same text
    where = {"device": given.device, "dtype": torch.bfloat16 if given.device == "cuda" else torch.float32}
    layer = torch.nn.Linear(DIM, 3 * HEADS * DIM, bias=False, **where)
    text = torch.randn(1, given.tokens, DIM, **where)
    (expected,) = torch.autograd.grad(loss_of(layer, text, foveal.attention), layer.weight)

    for strategy in ("ring", "all_to_all"):
        layer.zero_grad()
        own = foveal.distributed.shard(text, strategy=strategy)
        loss_of(layer, own, partial(foveal.distributed.attention, strategy=strategy)).backward()
        dist.all_reduce(layer.weight.grad)
        error = (layer.weight.grad - expected).norm() / expected.norm()
        if dist.get_rank() == 0:
            print(f"{strategy} on {dist.get_world_size()} ranks: the gradient differs by {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
