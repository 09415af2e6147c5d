"""NVRTC builds the planner's kernels for the benchmark's cases with no spill and no complaint from ptxas.

FOVEAL_GATE=all takes every case, not only the covering set.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

import foveal
from foveal._core import runtime
from foveal._runtime import _cache
from foveal.bench import _cases
from foveal.bench._contender import kernels_of

CAPABILITIES = (90,)

# Each row of the tile tables, each route of dQ, and each option that adds code to the inner loop.
COVERING = (
    *("d64-full-4k", "d128-causal-4k", "d256-causal-4k", "d256-causal-16k", "mla-192-128"),
    *("d72-4k", "vae-d512"),
    *("vit-197-d64", "short-82-causal", "swin", "f32-64", "f32-197", "f32-4k-causal"),
    *("bias-grad-drop-1k", "t5-encoder", "bert-padded", "documents", "gemma2", "alibi"),
    *("chunk-2k-on-8k", "mla-h128", "derive-d128-causal-4k"),
)


class Findings(NamedTuple):
    spilled_bytes: int = 0  # stored
    stack_bytes: int = 0  # spills, and arrays that did not become registers
    warnings: tuple[str, ...] = ()  # C75xx: a wgmma was serialised, or setmaxnreg ignored

    def within(self, allowed):
        return (
            self.spilled_bytes <= allowed.spilled_bytes
            and self.stack_bytes <= allowed.stack_bytes
            and set(self.warnings) <= set(allowed.warnings)
        )


# Hopper kernels that need a few more registers than their tiles leave, and the cases that get them.
# Each figure is the larger from NVRTC 13.0 and 13.2. Most of these spills run once a work item, or in the
# producer's warps.
EXCEPTIONS = {
    ("forward", Findings(4, 8)): "bert-padded gemma2",
    ("forward", Findings(16, 16)): "t5-decoder prefix-lm-tensor fp8-chunk",
    ("forward_float8", Findings(28, 32)): "fp8-causal-4k fp8-causal-16k fp8-flux fp8-video-32k",
    ("backward", Findings(4, 8)): "dropout-4k",
    ("backward", Findings(16, 16)): """
        d64-full-1k d64-full-4k d64-full-16k d64-causal-1k d64-causal-4k d64-causal-16k d32-1k d96-causal-4k
        d128-full-4k d128-full-16k d128-causal-4k d128-causal-16k packed-16k wide-160-heads llama3-8b flux
        bias-1k bias-grad-1k t5-decoder documents window-1k
        derive-d64-full-1k derive-d64-full-4k derive-d64-full-16k derive-d64-causal-1k derive-d64-causal-4k
        derive-d64-causal-16k derive-d128-full-4k derive-d128-full-16k derive-d128-causal-4k
        derive-d128-causal-16k blocks-128 video-window image-window
    """,
    ("backward", Findings(24, 16)): "alibi",
    (
        "backward",
        Findings(36, 24),
    ): "prefix-lm-d96 prefix-lm-tensor d256-full-16k d256-causal-16k",
    ("backward", Findings(28, 32)): "d40-16k d72-4k",
    ("backward", Findings(32, 24)): "padded-d96",
    ("backward", Findings(44, 24)): "vit-197-d80 vit-197-d88 vit-197-d128",
    ("backward", Findings(48, 24)): "d128-full-1k derive-d128-full-1k",
    ("backward", Findings(40, 32)): "t5-encoder",
    ("backward", Findings(68, 40)): "latency-256 short-256",
    ("backward_float32", Findings(16, 8)): "f32-4k-causal",
}
# The mma.sync kernels take all 255 registers, and their backward pass a few more.
SM80_ALLOWANCE = Findings(192, 192)


def findings_of(name, text, capability):
    log = runtime.compile_verbosely(name, text, capability)[1]
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert frames, f"ptxas gave no account of {name}:\n{log}"
    stack, spilled = (sum(map(int, column)) for column in zip(*frames, strict=True))
    return Findings(spilled, stack, tuple(sorted(set(re.findall(r"C75\d\d", log)))))


def allowance(case, kernel):
    for (kind, findings), cases in EXCEPTIONS.items():
        if case in cases.split() and re.search(f"sm90_{kind}_b?f(16|32)_", kernel):
            return findings
    return Findings()


def gated_cases():
    if os.environ.get("FOVEAL_GATE") != "all":
        return _cases.select(COVERING)
    return [case for case in _cases.all_cases() if case.group != "cpu"]


@pytest.fixture(scope="module")
def compiler():
    """Starts compiling a kernel, once however many cases share it."""
    try:
        runtime.compiler()
    except RuntimeError as error:
        pytest.skip(str(error))
    started = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:

        def start(source, capability):
            if (source, capability) not in started:
                started[source, capability] = pool.submit(findings_of, *source, capability)
            return started[source, capability]

        yield start


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("case", gated_cases(), ids=lambda case: case.name)
def test_kernels_compile_cleanly(compiler, case, capability):
    sources = kernels_of(case, case.passes, runtime.DeviceFacts(capability=capability))
    if not sources and case.name not in COVERING:
        pytest.skip("no kernel takes this case")
    assert sources
    jobs = {source: compiler(source, capability) for source in sources}
    faults = [
        f"{source.name}: {job.result()}"
        for source, job in jobs.items()
        if not job.result().within(allowance(case.name, source.name))
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "capability, dtype",
    [(75, torch.bfloat16), (80, torch.float64)],
    ids=str,
)
def test_portable_kernels_compile_cleanly(compiler, capability, dtype):
    def both_passes():
        q, k, v = (torch.empty(2, 100, 2, 64, dtype=dtype, requires_grad=True) for _ in range(3))
        bias, gains = (torch.empty(shape, requires_grad=True) for shape in ((100, 100), (2,)))
        functions = {
            "mask": foveal.Mask(lambda b, h, i, j: i // 32 == j // 32),
            "score_mod": lambda s, b, h, i, j: torch.tanh(s * gains[h]),
        }
        # The oldest GPU has the fewest instructions for functions to use.
        out = foveal.attention(q, k, v, bias=bias, sinks=gains, **(functions if capability == 75 else {}))
        out.backward(out)

    sources = _cache.sources(both_passes, runtime.DeviceFacts(capability=capability))
    assert sum("simt" in source.name for source in sources) == 5 + (
        dtype != torch.float64
    )  # which settles no delta
    jobs = [(source.name, compiler(source, capability)) for source in sources]
    found = {name: job.result() for name, job in jobs}
    assert not {name: one for name, one in found.items() if not one.within(Findings())}


@pytest.mark.parametrize(
    "capability, dtype, dim",
    [(80, torch.bfloat16, 128), (89, torch.float16, 64), (120, torch.float32, 64)],
    ids=str,
)
def test_sm80_kernels_compile_with_few_spills(compiler, capability, dtype, dim):
    def both_passes():
        q, k, v = (torch.empty(4, 2048, 8, dim, dtype=dtype, requires_grad=True) for _ in range(3))
        out = foveal.attention(q, k, v, causal=True)
        out.backward(out)

    sources = _cache.sources(both_passes, _cache.facts_for(capability))
    assert sum("sm80" in source.name for source in sources) >= 2
    jobs = [(source.name, compiler(source, capability)) for source in sources]
    assert not {name: job.result() for name, job in jobs if not job.result().within(SM80_ALLOWANCE)}


@pytest.mark.parametrize(
    "capability, stored",
    [(75, torch.bfloat16), (80, torch.float8_e4m3fn), (90, torch.bfloat16)],
    ids=str,
)
def test_decoding_kernels_compile_cleanly(compiler, capability, stored):
    def step():
        q, new = (torch.empty(4, 1, heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
        pages, table = torch.empty(8, 16, 8, 128, dtype=stored), torch.empty(4, 512, dtype=torch.int32)
        caches = pages, torch.empty_like(pages)
        foveal.attention_with_cache(q, *caches, table[:, 0], new_k=new, new_v=new, page_table=table)

    sources = _cache.sources(step, _cache.facts_for(capability))
    assert len(sources) == (2 if capability < 80 else 3)
    jobs = {source.name: compiler(source, capability) for source in sources}
    assert not {name: job.result() for name, job in jobs.items() if not job.result().within(Findings())}


@pytest.mark.parametrize("dim", [64, 128])
def test_the_largest_scores_cost_no_spill(compiler, dim):
    x = torch.empty(4, 4096, 8, dim, dtype=torch.bfloat16)
    sources = _cache.sources(lambda: foveal.attention(x, x, x, return_max_scores=True), _cache.facts_for(90))
    (source,) = (source for source in sources if "forward" in source.name)
    assert compiler(source, 90).result().within(Findings())


@pytest.mark.parametrize(
    "heads, dim, keys, deterministic, kernel",
    [
        (4, 128, 64, False, "fused"),
        (16, 128, 64, True, "collect"),
        (16, 576, 1, False, "scatter"),
        (128, 576, 1, False, "dq_hopper"),
    ],
)
def test_gathered_backward_kernels_compile_cleanly(compiler, heads, dim, keys, deterministic, kernel):
    def both_passes():
        q = torch.empty(1, 2048, heads, dim, dtype=torch.bfloat16, requires_grad=True)
        k = torch.empty(1, 32768, 1, dim, dtype=torch.bfloat16, requires_grad=True)
        v = k[..., :512] if dim == 576 else torch.empty_like(k, requires_grad=True)
        mask = foveal.masks.selected(torch.empty(1, 1, 2048, 1024 // keys, dtype=torch.int32), (1, keys))
        out = foveal.attention(q, k, v, mask=mask, deterministic=deterministic)
        torch.autograd.grad(out, (q, k, v), out)

    sources = [source for source in _cache.sources(both_passes) if "gathered" in source.name]
    assert any(kernel in source.name for source in sources)
    jobs = {source.name: compiler(source, 90) for source in sources}
    assert not {name: job.result() for name, job in jobs.items() if not job.result().within(Findings())}


@pytest.mark.parametrize(
    "options", [{}, {"softcap": 30.0, "dropout": 0.1, "seed": 1}], ids=["plain", "options"]
)
def test_forward_strips_compile_cleanly(compiler, options):
    q = torch.empty(4, 4096, 1, 1024, dtype=torch.bfloat16)
    sources = _cache.sources(lambda: foveal.attention(q, q, q, **options))
    assert any("forward_values" in source.name for source in sources)
    jobs = {source.name: compiler(source, 90) for source in sources}
    assert not {name: job.result() for name, job in jobs.items() if not job.result().within(Findings())}


FAULTY = """
#include "ptx/thread.cuh"
#include "ptx/wgmma.cuh"
using namespace foveal;
struct Params {{ volatile float* data; u64 descriptor; }};
FOVEAL_KERNEL(faulty, Params, {threads}, 1) {{
  float d[128];
  FOVEAL_UNROLL
  for (int n = 0; n < 128; ++n) d[n] = params.data[n];
  {statement};
  FOVEAL_UNROLL
  for (int n = 0; n < 128; ++n) params.data[n] = d[n];
}}
"""


def test_a_spill_fails_the_gate(compiler):
    found = compiler(("faulty", FAULTY.format(threads=1024, statement="")), 90).result()
    assert found.spilled_bytes > 0 and not found.within(Findings())


def test_a_product_with_no_fence_fails_the_gate(compiler):
    product = "ptx::Wgmma<256>::from_shared<f16, false, false>(d, params.descriptor, params.descriptor, true)"
    found = compiler(("faulty", FAULTY.format(threads=128, statement=product)), 90).result()
    assert found.warnings and not found.within(Findings())
