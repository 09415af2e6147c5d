"""Inputs that try eight-bit attention, and the measures of its error. Tests and tools share them."""

import contextlib
import wave
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional

import foveal
from support import overridden

FLOAT8 = torch.float8_e4m3fn
DIM = 128
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")  # from Debian's pocketsphinx-testdata


def forced():
    """Calls take the 8-bit products even if they are too small to gain by them."""
    return overridden({"eight_bit.row_cost": -1})


def uses_eight_bits(explanation):
    return not any("8-bit products are not used" in note for note in explanation.notes)


def rounded_by_head(x):
    """As float8, and its scale for each sequence and head."""
    scale = x.abs().amax((1, 3)).float().clamp(min=1e-20) / 448
    return (x.float() / scale[:, None, :, None]).to(FLOAT8), scale


@dataclass
class Layer:
    """One call's bfloat16 inputs. If it is causal, the queries are the last."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float = DIM**-0.5
    causal: bool = False

    def to(self, device):
        return Layer(self.q.to(device), self.k.to(device), self.v.to(device), self.scale, self.causal)

    def attend(self, float8=False, **arguments):
        """Narrow heads are padded with zeros, which changes no score, to the size that the kernel takes."""
        q, k, v = (functional.pad(x, (0, DIM - x.shape[-1])) for x in (self.q, self.k, self.v))
        arguments |= {"scale": self.scale, "causal": self.causal}
        if float8:
            (q, of_q), (k, of_k), (v, of_v) = map(rounded_by_head, (q, k, v))
            arguments |= {"q_scale": of_q, "k_scale": of_k, "v_scale": of_v}
        with forced():
            if q.dtype == FLOAT8 or arguments.get("quantize"):
                assert uses_eight_bits(explanation := foveal.explain(q, k, v, **arguments)), explanation
            return foveal.attention(q, k, v, **arguments)[..., : self.v.shape[-1]]

    def dequantised(self):
        """What float8 inputs with one scale a head stand for."""
        pairs = map(rounded_by_head, (self.q, self.k, self.v))
        return Layer(*(x.double() * scale[:, None, :, None] for x, scale in pairs), self.scale, self.causal)

    def _by_head(self):
        group = self.q.shape[2] // self.k.shape[2]
        k, v = (x.repeat_interleave(group, 2) for x in (self.k, self.v))
        return [x.double().transpose(1, 2) for x in (self.q, k, v)]

    def _scores(self, q, k):
        scores = q @ k.mT * self.scale
        rows, keys = scores.shape[-2:]
        hidden = torch.ones(rows, keys, dtype=torch.bool, device=q.device).triu(keys - rows + 1)
        return scores.masked_fill_(hidden, -torch.inf) if self.causal else scores

    def exact(self):
        """The output, and the bound of docs/eight-bit.md on the length of each row's error."""
        q, k, v = self._by_head()
        weights = self._scores(q, k).softmax(-1)
        farthest = (k - k.mean(2, keepdim=True)).norm(dim=-1).amax(-1, keepdim=True)
        reach = abs(self.scale) * q.norm(dim=-1) * farthest
        size = (weights @ v.norm(dim=-1, keepdim=True))[..., 0] + v.mean(2, keepdim=True).norm(dim=-1)
        return (weights @ v).transpose(1, 2), ((1 / 16 + reach / 512) * size).mT

    def one_scale_a_head(self):
        """A model of FlashAttention-3's scheme, and not that library. It sums exactly, which flatters it."""
        q, k, v = self.dequantised()._by_head()
        scores = self._scores(q, k)
        weights = (scores - scores.amax(-1, keepdim=True)).exp_() * 256
        out = weights.to(FLOAT8).double() @ v / weights.sum(-1, keepdim=True)
        return out.transpose(1, 2).bfloat16()


def error_of(out, exact):
    """The error's root mean square, over the output's."""
    return float((out.double() - exact).norm() / exact.norm())


def share_of_bound(out, exact, bound):
    """In the worst row."""
    return float(((out.double() - exact).norm(dim=-1) / bound).max())


def normal(keys=1024, heads=2, queries=128):
    return Layer(*(torch.randn(1, rows, heads, DIM).bfloat16() for rows in (queries, keys, keys)))


def outlier_channels():
    """Two channels of q and k are six times as large as the rest, and two of v thirty times."""
    layer = normal()
    for x, factor in ((layer.q, 6), (layer.k, 6), (layer.v, 30)):
        x[..., [5, 77]] *= factor
    return layer


def large_means():
    """Each channel of k and v has a mean of some eight times its spread."""
    layer = normal()
    for x in (layer.k, layer.v):
        x += 8 * torch.randn(1, 1, 2, DIM)
    return layer


def long_keys():
    return normal(keys=131072, heads=1, queries=16)


def sink_before_long_keys():
    """The first key takes half of the weight, and each of the rest a 250,000th."""
    layer = long_keys()
    layer.q[..., 0], layer.k[..., 0] = 8, 0
    layer.k[:, 0] = 0
    layer.k[:, 0, :, 0] = 12.3 / 8 / layer.scale
    layer.v += 1
    return layer


SYNTHETIC = (normal, outlier_channels, large_means, long_keys, sink_before_long_keys)


def load(name, attend, auto="AutoModel"):
    """A pretrained model in float32, whose attention is `attend(layer)`. Its inputs must have no padding."""
    import transformers

    def function(module, query, key, value, attention_mask, scaling=None, **_):
        qkv = [x.transpose(1, 2).bfloat16() for x in (query, key, value)]
        layer = Layer(*qkv, scaling or query.shape[-1] ** -0.5, getattr(module, "is_causal", False))
        return attend(layer).to(query.dtype), None

    transformers.AttentionInterface.register("eight_bit_cases", function)
    return getattr(transformers, auto).from_pretrained(
        name, attn_implementation="eight_bit_cases", dtype=torch.float32
    )


def _text(name):
    import transformers

    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    words = " ".join(text.split())
    return {"input_ids": tokenizer(words, truncation=True, max_length=1024, return_tensors="pt").input_ids}


def _speech(name):
    """Twenty-five seconds of a novel, read aloud."""
    import transformers

    frames = bytearray()
    for path in sorted(SPEECH.glob("*.wav")):
        with wave.open(str(path)) as file:
            frames += file.readframes(file.getnframes())
    samples = (torch.frombuffer(frames, dtype=torch.int16) / 32768).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return {"input_features": extractor(samples, sampling_rate=16000, return_tensors="pt").input_features}


def _photograph(name):
    from matplotlib import cbook, image

    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1)[None]
    size = 448 if "dinov2" in name else 224
    return {"pixel_values": functional.interpolate(pixels / 127.5 - 1, (size, size), mode="area")}


MODELS = {
    "HuggingFaceTB/SmolLM2-135M": _text,
    "openai-community/gpt2": _text,
    "openai/whisper-tiny": _speech,
    "google/vit-base-patch16-224": _photograph,
    "facebook/dinov2-small": _photograph,
}


def activations(name, queries=64):
    """Each layer of a model in MODELS, with all its keys. Its queries are the last, or evenly spread."""
    layers = []

    def keep(layer):
        rows = slice(-queries, None) if layer.causal else slice(None, None, layer.q.shape[1] // queries)
        layers.append(Layer(layer.q[:, rows][:, :queries], layer.k, layer.v, layer.scale, layer.causal))
        return foveal.attention(layer.q, layer.k, layer.v, scale=layer.scale, causal=layer.causal)

    model = load(name, keep)
    with torch.no_grad():
        (model.get_encoder() if model.config.is_encoder_decoder else model)(**MODELS[name](name))
    return layers


@contextlib.contextmanager
def on_hopper():
    """Gives the device for tensors: the GPU if it is a Hopper, or else the CPU, with the emulator on."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        yield "cuda"
        return
    import emulator

    with emulator.installed():
        yield "cpu"
