"""Pretrained models give what they give with eager attention, in float32 on the CPU.

    pip install ".[test,pretrained]" && pytest -m pretrained

The first run downloads 2 GB of weights.
"""

import functools

import pytest
import torch

from models import (
    assert_generates_as_eager,
    assert_matches_eager,
    assert_same_gradients,
    error_of,
    launches,
    use,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.pretrained

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
VIT, WHISPER = "google/vit-base-patch16-224", "openai/whisper-tiny"
TEXTS = [
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of",
    "The capital of France is",
    "Water boils at a lower temperature on a mountain because",
]
GERMAN = ["Es war die beste aller Zeiten, es war die schlimmste.", "Die Hauptstadt", "Wasser kocht früher."]
SIDES = ["left", "right"]
NEW_TOKENS = 12


@functools.lru_cache(maxsize=1)
def load(name, auto="AutoModelForCausalLM"):
    model = getattr(transformers, auto).from_pretrained(
        name, attn_implementation="foveal", dtype=torch.float32
    )
    assert model.config._attn_implementation == "foveal"
    return model


@functools.cache
def tokenizer_of(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def encode(name, side, texts=TEXTS):
    inputs = dict(tokenizer_of(name)(texts, padding=True, padding_side=side, return_tensors="pt"))
    assert not inputs["attention_mask"].all()
    return inputs


def with_positions(inputs):
    """Those that each text has alone."""
    return {**inputs, "position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def as_targets(inputs):
    return {f"decoder_{name}": inputs[name] for name in ("input_ids", "attention_mask")}


def assert_decoder_matches(name, side):
    model, inputs = load(name), with_positions(encode(name, side))
    assert_matches_eager(model, inputs, inputs["attention_mask"], layers=model.config.num_hidden_layers)


def assert_decoder_generates(name, **settings):
    model, inputs = load(name), encode(name, "left")
    settings |= {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer_of(name).pad_token_id}
    _, seen = assert_generates_as_eager(model, inputs, **settings)
    assert len(seen) == NEW_TOKENS * model.config.num_hidden_layers
    return seen


@pytest.mark.parametrize("side", SIDES)
def test_gpt2(side):
    assert_decoder_matches(GPT2, side)


def test_gpt2_generates():
    assert_decoder_generates(GPT2)


@pytest.mark.parametrize("side", SIDES)
def test_smollm2(side):
    assert_decoder_matches(SMOL, side)


def test_smollm2_generates():
    assert_decoder_generates(SMOL)


def test_smollm2_generates_with_a_static_cache():
    seen = assert_decoder_generates(SMOL, cache_implementation="static")
    assert len({launch.tensors["k"].shape for launch in seen}) == 1
    assert "kv_lens" in seen[-1].tensors


def test_smollm2_fine_tunes_on_packed_documents_in_one_graph():
    def gradients_of(loss):
        model.zero_grad()
        loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    model = load.__wrapped__(SMOL).train()  # a copy of its own, since it learns
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    texts = [torch.tensor(ids) for ids in tokenizer_of(SMOL)(TEXTS)["input_ids"]]
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    losses = []
    for documents in (texts, [texts[1], *texts[0].split(15), texts[2]], texts[::-1]):
        ids = torch.cat(documents)[None]
        positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
        use(model, "eager")
        alone = [model(document[None], labels=document[None], use_cache=False) for document in documents]
        counts = [len(document) - 1 for document in documents]
        loss = sum(each.loss * count for each, count in zip(alone, counts, strict=True)) / sum(counts)
        expected = gradients_of(loss)

        use(model, "foveal")
        labels = ids.masked_fill(positions == 0, -100)
        with torch._dynamo.config.patch(error_on_recompile=bool(losses)), launches() as seen:
            packed = compiled(ids, position_ids=positions, labels=labels, use_cache=False)
            found = gradients_of(packed.loss)
        assert len(seen.forward) == len(seen.backward) == model.config.num_hidden_layers
        assert not any("mask" in launch.tensors or launch.biases for launch in seen.forward)
        assert error_of(packed.logits, torch.cat([each.logits for each in alone], 1)) < 1e-4
        assert error_of(packed.loss, loss) < 1e-5
        assert_same_gradients(found, expected, 1e-4)
        optimizer.step()
        losses.append(packed.loss.item())
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("side", SIDES)
def test_bert(side):
    inputs = with_positions(encode(BERT, side))
    assert_matches_eager(load(BERT, "AutoModelForMaskedLM"), inputs, inputs["attention_mask"], layers=12)


@pytest.mark.parametrize("side", SIDES)
def test_t5(side):
    targets = encode(T5, side, GERMAN)
    inputs = encode(T5, side) | as_targets(targets)
    assert_matches_eager(load(T5, "AutoModelForSeq2SeqLM"), inputs, targets["attention_mask"], layers=18)


@pytest.mark.parametrize("side", SIDES)
def test_t5_generates(side):
    inputs = encode(T5, side, [f"translate English to German: {text}" for text in TEXTS])
    tokens, _ = assert_generates_as_eager(
        load(T5, "AutoModelForSeq2SeqLM"), inputs, max_new_tokens=NEW_TOKENS
    )
    assert "Hauptstadt" in tokenizer_of(T5).decode(tokens[1])


def test_vit():
    from skimage import data

    photographs = [torch.tensor(image).permute(2, 0, 1)[None] for image in (data.cat(), data.coffee())]
    resized = [torch.nn.functional.interpolate(x / 127.5 - 1, (224, 224), mode="area") for x in photographs]
    model, inputs = load(VIT, "AutoModelForImageClassification"), {"pixel_values": torch.cat(resized)}
    assert_matches_eager(model, inputs, layers=12)
    with torch.no_grad():
        cat, coffee = (model.config.id2label[n] for n in model(**inputs).logits.argmax(1).tolist())
    assert "cat" in cat and "espresso" in coffee


def sounds():
    """Two tunes of unequal lengths."""
    time = torch.arange(48_000) / 16_000
    waves = [torch.sin(2 * torch.pi * 220 * time * (1 + (time * rate).floor() % 5 / 4)) for rate in (3, 5)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    clips = [waves[0].numpy(), waves[1][:30_000].numpy()]
    return dict(extractor(clips, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True))


@pytest.mark.parametrize("side", SIDES)
def test_whisper(side):
    targets = encode(WHISPER, side, TEXTS[:2])
    model, inputs = load(WHISPER, "AutoModelForSpeechSeq2Seq"), sounds() | as_targets(targets)
    assert_matches_eager(model, inputs, targets["attention_mask"], layers=12)


def test_whisper_generates():
    settings = {"language": "en", "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    assert_generates_as_eager(load(WHISPER, "AutoModelForSpeechSeq2Seq"), sounds(), **settings)
