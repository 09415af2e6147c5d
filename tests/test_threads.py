"""Calls from several threads at once."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import foveal
from support import run

THREADS = 6


def test_threads_start_together_on_kernels_that_are_not_yet_compiled(backend):
    shared = foveal.Mask(lambda b, h, i, j: (i + j) % 7 != 3)
    calls = [(backend.qkv(2, 150), {"mask": shared} if n % 2 else {"causal": True}) for n in range(THREADS)]
    ready = threading.Barrier(THREADS)
    if backend.name == "cuda":
        torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()) if backend.name == "cuda" else contextlib.nullcontext():
            ready.wait()
            results = [run(*call[0], **call[1]) for _ in range(3)]
            return [{name: x.cpu() for name, x in each.items()} for each in results]

    with ThreadPoolExecutor(THREADS) as pool:
        found = list(pool.map(work, calls))
    for (qkv, arguments), results in zip(calls, found, strict=True):
        for each in results:
            torch.testing.assert_close(each, run(*qkv, **arguments), check_device=False)


def test_one_threads_error_leaves_the_others_alone(backend):
    q, k, v = backend.qkv()
    expected = foveal.attention(q, k, v, causal=True)
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(foveal.attention, q, k, v[:, n % 2 :], causal=True) for n in range(40)]
    assert all(isinstance(job.exception(), ValueError) for job in jobs[1::2])
    assert all(torch.equal(job.result(), expected) for job in jobs[::2])
