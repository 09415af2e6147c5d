"""What only a real GPU shows: streams, graphs, devices and memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foveal
from support import Backend, check, run

pytestmark = pytest.mark.gpu
GPU = Backend("cuda")


def test_work_goes_to_the_current_stream():
    q, k, v = GPU.qkv()
    expected = run(q, k, v)
    late = torch.full_like(q, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        found = run(late.copy_(q), k, v)
        assert not torch.cuda.current_stream().query(), "a call waited for the GPU"
        torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(*(x.to("cuda:1") for x in GPU.qkv()))
    assert torch.cuda.current_device() == 0


def in_a_green_context():
    """Both passes, and their replays, on a stream with a few of the GPU's multiprocessors."""
    qkv = GPU.qkv(4, 2048, heads=8, dim=128)
    expected = run(*qkv, causal=True)
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    stream = context.Stream()
    assert foveal._core.runtime.device_facts(0, stream.cuda_stream).multiprocessors == 16
    with torch.cuda.stream(stream):
        for _ in range(3):
            torch.testing.assert_close(run(*qkv, causal=True), expected, rtol=4e-3, atol=4e-3)
    context.set_context()
    assert foveal._core.runtime.device_facts(0, 0).multiprocessors == 16
    # Autograd's own thread stays in the primary context, whose default stream is another one.
    for n in range(25):
        torch.cuda._sleep(n % 2 * 10_000_000)
        torch.testing.assert_close(run(*qkv, causal=True), expected, rtol=4e-3, atol=4e-3)
    context.pop_context()
    torch.testing.assert_close(run(*qkv, causal=True), expected, rtol=4e-3, atol=4e-3)


def test_a_green_context_is_used_with_its_own_multiprocessors():
    if not getattr(torch.cuda.green_contexts, "SUPPORTED", True):
        pytest.skip("this build of torch has no green contexts")
    # A kernel that counted on more multiprocessors would hang.
    command = [sys.executable, "-c", "import test_gpu_calls; test_gpu_calls.in_a_green_context()"]
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=120)


def test_each_replay_of_a_graph_drops_new_positions():
    identity = torch.eye(128, dtype=torch.float16, device="cuda")[None, :, None].contiguous()
    zeros, graph = torch.zeros_like(identity), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(zeros, zeros, identity, upstream=[identity], dropout=0.5)
    kept = []
    for _ in range(2):
        graph.replay()
        kept.append(results["out"][0, :, 0] != 0)
        assert torch.equal(kept[-1], results["v"][0, :, 0].T != 0)
    assert 0.45 < (kept[0] == kept[1]).float().mean() < 0.55


def test_a_replay_sees_new_lengths():
    qkv, lengths, graph = GPU.qkv(), GPU.ints([150, 150]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = foveal.attention(*qkv, kv_lens=lengths)
    lengths.copy_(torch.tensor([3, 131]))
    graph.replay()
    assert torch.equal(out, foveal.attention(*qkv, kv_lens=lengths))


def test_memory_is_linear_in_the_length():
    q, k, v = GPU.qkv(1, 32768)
    bias = GPU.randn(1, 2, 1, 32768)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run(q, k, v, bias=bias, upstream=[q])
    assert torch.cuda.max_memory_allocated() - before < 12 * q.nbytes


def test_running_out_of_memory_is_torchs_own_error():
    q, k, v = GPU.qkv()
    huge = q[:1].expand(2**27, -1, -1, -1)
    with pytest.raises(torch.OutOfMemoryError):
        foveal.attention(huge, huge, huge)
    check(q, k, v)


def test_precompile_leaves_nothing_to_compile():
    q, k, v = (x.requires_grad_() for x in GPU.qkv(dim=48))
    foveal.precompile(q, k, v, dropout=0.1)
    before = foveal._core.runtime.compile_count()
    foveal.attention(q, k, v, dropout=0.1).backward(q.detach())
    assert foveal._core.runtime.compile_count() == before
