"""A forward pass that has to compile also starts on the kernels of its backward pass."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch

import foveal
from foveal import _core
from foveal._runtime import _cache

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="no core is idle")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("device") / "idle.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-Iinclude", "-Isrc", "-Ikernels"]
    subprocess.run(["c++", "tests/runtime/idle_device.cpp", *flags, "-o", path], cwd=ROOT, check=True)
    library = ctypes.CDLL(str(path))
    library.new_device.restype, library.compiled_ahead.restype = ctypes.c_void_p, ctypes.c_char_p
    return library


@pytest.fixture
def ahead(library):
    """Returns the sources that were compiled ahead so far."""
    device = library.new_device()
    _core.runtime.emulate_with(device)
    yield lambda: library.compiled_ahead(ctypes.c_void_p(device)).decode().split("\f")[:-1]
    _core.runtime.emulate_with(0)


def leaf(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def learned_scores():
    slope = torch.ones(8, requires_grad=True)
    return {"score_mod": lambda score, b, h, i, j: score * slope[h]}


OPTIONS = {
    "plain": dict,
    "causal with dropout": lambda: {"causal": True, "dropout": 0.1},
    "learned bias": lambda: {"bias": leaf(1, 8, 1024, 1024)},
    "fixed bias": lambda: {"bias": leaf(1, 8, 1024, 1024).detach()},
    "learned scores": learned_scores,
}


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_the_kernels_are_those_of_the_backward_pass(ahead, options, is_fused):
    q, k, v = leaf(4, 1024, 3, 8, 64).unbind(2) if is_fused else [leaf(4, 1024, 8, 64) for _ in range(3)]
    out = foveal.attention(q, k, v, **OPTIONS[options]())
    launched = _cache.sources(lambda: out.backward(torch.empty_like(out)))
    assert sorted(ahead()) == sorted({kernel.text for kernel in launched})


def test_a_call_that_needs_no_gradient_compiles_nothing_ahead(ahead):
    q = leaf(4, 1024, 8, 64)
    with torch.no_grad():
        foveal.attention(q, q, q)
    q = q.detach()
    foveal.attention(q, q, q, causal=True, return_lse=True)
    assert ahead() == []


def test_only_a_call_that_compiles_looks_ahead(ahead):
    q = leaf(4, 1024, 8, 64)
    foveal.attention(q, q, q)
    first = ahead()
    foveal.attention(q, q, q, scale=0.3)
    assert first != [] and ahead() == first
