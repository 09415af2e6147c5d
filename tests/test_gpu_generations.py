"""Every kind of call compiles for each GPU of docs/gpus.md, with the NVRTC that its users have.

FOVEAL_GATE=all takes each kind of call in each dtype.
"""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import foveal
from foveal import _core
from foveal._runtime import _cache
from support import FLOATS, Backend, Capturing, overridden, run

CPU = Backend("cpu")
OLDEST = "12.1"  # tools/run installs it, in the folder that FOVEAL_OLDEST_NVRTC names
ALL = os.environ.get("FOVEAL_GATE") == "all"

# A process has one NVRTC. This one loads the extension alone, which spares it the import of torch.
COMPILER = f"""
import importlib.util, json, sys
spec = importlib.util.spec_from_file_location("_core", {_core.__file__!r})
spec.loader.exec_module(core := importlib.util.module_from_spec(spec))
capability, sources = json.load(sys.stdin)
logs = [core.runtime.compile_verbosely(name, text, capability)[1] for name, text in sources]
json.dump(["{{0.major}}.{{0.minor}}".format(core.runtime.compiler()), logs], sys.stdout)
"""


def plain(dtype):
    for length in (2048, 768):  # dQ is summed, or made apart
        run(*CPU.qkv(8, length, heads=4, dim=128, dtype=dtype), causal=True)


def options(dtype):
    """With an odd head size, so with copies."""
    bias, small = CPU.randn(1, 2, 150, 150, dtype=dtype), CPU.randn(2, dtype=torch.float32)
    arguments = {"bias": bias, "sinks": small, "alibi_slopes": small, "softcap": 9.0, "dropout": 0.1}
    run(*CPU.qkv(dim=61, dtype=dtype), **arguments, kv_lens=CPU.ints([9, 150]), deterministic=True)


def biased(dtype):
    run(*CPU.qkv(1, 1024, dtype=dtype), bias=CPU.randn(1, 2, 1024, 1024, dtype=dtype), deterministic=True)


def functions(dtype):
    kinds = CPU.ints([1, 0])
    gains = Capturing(
        lambda t: lambda s, b, h, i, j: torch.tanh(s * t[kinds[h]]), CPU.randn(2, dtype=torch.float32)
    )
    run(*CPU.qkv(dtype=dtype), mask=foveal.Mask(lambda b, h, i, j: i // 32 == j // 32), score_mod=gains)


def wide(dtype):
    for strips in (0, 1):
        with overridden({"forward.in_strips": strips}):
            run(*CPU.qkv(1, 1024, dim=512, dtype=dtype))


def masked(dtype):
    """By labels and by a tensor, and with keys that end within a tile."""
    qkv = CPU.qkv(8, 400, heads=8, dtype=dtype)
    run(*qkv, mask=(foveal.masks.documents(torch.arange(400) // 70), CPU.coins(1, 1, 400, 400)))
    run(*CPU.qkv(8, 82, dtype=dtype))


def serving(dtype):
    q, k, v = CPU.qkv(2, 1, 4096, heads=4, kv_heads=1, dim=128, dtype=dtype)
    foveal.attention_with_cache(q, k, v, CPU.ints([9, 4000]), new_k=k[:, :1], new_v=v[:, :1])


def prompts(dtype):
    """Through the copy engine, and gathered from float8."""
    q, table = CPU.randn(1, 256, 4, 128, dtype=dtype), CPU.ints([list(range(20))])
    for stored in (dtype, torch.float8_e4m3fn):
        k, v = torch.empty(2, 20, 16, 1, 128, dtype=stored)
        foveal.attention_with_cache(q, k, v, CPU.ints([300]), page_table=table, causal=True)


def latent(dtype):
    q, k, _ = CPU.qkv(1, 1, 100, heads=64, kv_heads=1, dim=576, dtype=dtype)
    foveal.attention_with_cache(q, k, k[..., :512], CPU.ints([90]))


def eight_bits(dtype):
    x = torch.empty(1, 8192, 4, 128, dtype=dtype)
    foveal.attention(x, x, x, causal=True, quantize=True)
    foveal.attention(*3 * [x.to(torch.float8_e4m3fn)])


def selections(dtype):
    """Single keys of a latent cache, and blocks."""
    for heads, dim, keys in ((64, 576, 1), (2, 64, 64)):
        q, k = torch.empty(1, 512, heads, dim, dtype=dtype), torch.empty(1, 8192, 1, dim, dtype=dtype)
        mask = foveal.masks.selected(torch.empty(1, 1, 512, 8, dtype=torch.int32), (1, keys))
        run(q, k, k[..., :512], mask=mask)


def pieces(dtype):
    out = CPU.qkv(dtype=dtype)[0]
    lse = CPU.randn(2, 2, 150, dtype=torch.promote_types(dtype, torch.float32))
    foveal.merge([out, out], [lse, lse])
    foveal.dropout_mask((1, 1, 8, 8), 0.1, 0)


def derivatives(dtype):
    q, k, v = CPU.qkv(dim=128, dtype=dtype)
    torch.autograd.functional.vhp(lambda x: foveal.attention(q, x, v).sum(), k, k)
    torch.autograd.functional.vhp(lambda *x: foveal.attention(*x).sum(), (q, k, v), (q, k, v))
    foveal.key_weights(q, k)


KINDS = (derivatives, plain, options, biased, functions, wide, serving, prompts, latent, selections, pieces)
# By NVRTC and compute capability: what CI compiles, beyond test_compile_gate.py.
TARGETS = {
    (12, 60): {functions: torch.float64, serving: torch.bfloat16, pieces: torch.bfloat16},
    (12, 70): {plain: torch.float16, derivatives: torch.float32},
    (OLDEST, 75): {plain: torch.float16},
    (OLDEST, 80): {biased: torch.float16},
    (OLDEST, 90): {
        **dict.fromkeys(
            (derivatives, plain, options, biased, wide, serving, prompts, latent, pieces), torch.bfloat16
        ),
        functions: torch.float32,
        masked: torch.bfloat16,
        selections: torch.bfloat16,
        eight_bits: torch.bfloat16,
    },
    (12, 90): dict.fromkeys((selections, latent, eight_bits, biased), torch.bfloat16),
    (13, 75): {serving: torch.float16},
    (13, 80): {},
    (13, 89): {},
    (13, 90): {},
    (13, 100): {plain: torch.bfloat16},
    (13, 120): {serving: torch.bfloat16},
}


def compile_with(version, capability, sources):
    roots = [os.environ.get("FOVEAL_OLDEST_NVRTC", "")] if version == OLDEST else sys.path
    places = [Path(root, "nvidia", part, "lib") for root in roots for part in ("cu13", "cuda_nvrtc")]
    libraries = [path for place in places if (path := place / f"libnvrtc.so.{str(version)[:2]}").exists()]
    if not libraries:
        pytest.skip(f"NVRTC {version} is not installed")
    return subprocess.run(
        [sys.executable, "-B", "-c", COMPILER],
        input=json.dumps([capability, sources]),
        env=os.environ | {"FOVEAL_NVRTC": str(libraries[0])},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("version, capability", [target for target in TARGETS if TARGETS[target] or ALL])
def test_kernels_compile(version, capability):
    calls = TARGETS[version, capability].items()
    if ALL:
        calls = [(kind, dtype) for kind in KINDS for dtype in FLOATS]
    facts = _cache.facts_for(capability)
    sources = sorted({source for call in calls for source in _cache.sources(partial(*call), facts)})
    done = compile_with(version, capability, sources)
    assert done.returncode == 0, done.stderr
    used, logs = json.loads(done.stdout)
    assert used.startswith(str(version)) and len(logs) == len(sources) > 0
    # C75xx: a wgmma was serialised, or setmaxnreg ignored.
    assert not [log for log in logs if re.search(r"C75\d\d", log)]


def test_the_oldest_nvrtc_gets_every_family():
    names = " ".join(
        source.name
        for (version, capability), calls in TARGETS.items()
        for call in calls.items()
        if version == OLDEST
        for source in _cache.sources(partial(*call), _cache.facts_for(capability))
    )
    families = (
        "sm90_forward_b",
        "sm90_backward_b",
        "sm90_backward_dq",
        "bias_sum",
        "forward_wide",
        "forward_weights",
        "backward_products",
        "float32",
        "decode_hopper",
        "gathered_backward_dq_hopper",
        "gathered_backward_fused",
    )
    assert not [
        word
        for word in (*families, "sm80", "simt", "decode", "classify", "lookups", "merge")
        if word not in names
    ]
    assert f"NVRTC {OLDEST} or later" in (Path(__file__).parents[1] / "docs" / "gpus.md").read_text()


@pytest.mark.parametrize(
    "major, capability, words",
    [(13, 60, "is too new"), (13, 70, "nvidia-cuda-nvrtc-cu12"), (12, 110, "is too old")],
)
def test_an_nvrtc_that_lacks_the_gpu_says_what_to_install(major, capability, words):
    errors = compile_with(major, capability, [("nothing", "")]).stderr
    assert words in errors and "Install a build of torch" in errors


def test_a_gpu_older_than_pascal_is_refused():
    with pytest.raises(NotImplementedError, match=r"compute capability 6\.0 or later, and this GPU is 5\.2"):
        _cache.sources(partial(plain, torch.float16), _core.runtime.DeviceFacts(capability=52))
