"""The accuracy rule on every instruction set that this machine runs, and on the ways that work is divided."""

import contextlib
import re
import sys
import threading
from pathlib import Path

import pytest
import torch

import foveal
from support import FLOATS, Backend, assert_same, check, poisoned, run

CPU = Backend("cpu")


@pytest.fixture(autouse=True)
def poison():
    with poisoned():
        yield


def family_for(dtype):
    return foveal.explain(*CPU.qkv(seq_q=1, dtype=dtype)).family


def choose(name, monkeypatch):
    monkeypatch.setenv("_FOVEAL_CPU_ISA", name)
    try:
        assert family_for(torch.bfloat16) == f"cpu-{name}"
    except ValueError:
        pytest.skip(f"this CPU has no {name}")


@pytest.fixture(params=["portable", "avx2", "avx512"])
def instruction_set(request, monkeypatch):
    choose(request.param, monkeypatch)


@pytest.fixture(params=["amx", "amx-model"])
def matrix_unit(request, monkeypatch):
    choose(request.param, monkeypatch)


@pytest.fixture
def many_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    yield
    torch.set_num_threads(before)


def test_the_widest_instruction_set_is_chosen(monkeypatch):
    monkeypatch.delenv("_FOVEAL_CPU_ISA", raising=False)
    expected = {"AVX512": "cpu-avx512", "AVX2": "cpu-avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert foveal.explain(*CPU.qkv(seq_q=1)).family == (expected or "cpu-portable")


def test_bfloat16_goes_to_amx_where_there_is_one(monkeypatch):
    choose("amx", monkeypatch)
    monkeypatch.delenv("_FOVEAL_CPU_ISA")
    assert family_for(torch.bfloat16) == "cpu-amx"


def test_an_unknown_instruction_set_raises(monkeypatch):
    monkeypatch.setenv("_FOVEAL_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match='"mmx".*portable'):
        foveal.attention(*CPU.qkv(seq_q=1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_remainder_of_a_vector_and_a_block(instruction_set, dtype):
    for seq_q, seq_kv, dim, dim_v in [(9, 7, 1, 5), (17, 66, 31, 8), (47, 75, 40, 136), (133, 131, 64, 50)]:
        check(*CPU.qkv(1, seq_q, seq_kv, dim=dim, dim_v=dim_v, dtype=dtype), causal="bottom_right")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_all_options_at_once(instruction_set, dtype):
    check(
        *CPU.qkv(2, 100, 150, heads=4, kv_heads=2, dim=24, dtype=dtype),
        window=(70, 3),
        bias=(CPU.randn(1, 4, 100, 150, dtype=dtype), CPU.randn(2, 1, 1, 150, dtype=dtype)),
        mask=CPU.coins(2, 1, 100, 150),
        softcap=3.0,
        alibi_slopes=CPU.randn(4, dtype=dtype).abs() / 20,
        sinks=CPU.randn(4, dtype=dtype),
        dropout=0.2,
        seed=5,
        kv_offset=13,
        through_lse=True,
    )


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_decoding(instruction_set, layout, dtype):
    for seq_q, heads, kv_heads in [(1, 3, 3), (1, 12, 3), (3, 22, 11), (1, 16, 1)]:
        qkv = CPU.qkv(2, seq_q, 205, heads, kv_heads, dim=128, dtype=dtype)
        if layout == "bhsd":
            qkv = [x.transpose(1, 2).contiguous() for x in qkv]
        check(*qkv, layout=layout, causal="bottom_right", kv_starts=CPU.ints([0, 70]), wanted=())


def test_dropout_keeps_the_same_positions(instruction_set, monkeypatch):
    ours = foveal.dropout_mask((2, 3, 70, 100), 0.3, 11, kv_offset=45)
    monkeypatch.setenv("_FOVEAL_CPU_ISA", "portable")
    assert torch.equal(ours, foveal.dropout_mask((2, 3, 70, 145), 0.3, 11)[..., 45:])


@pytest.mark.parametrize("seq_q", [1, 4, 40])
@pytest.mark.parametrize("scale", [1.0, 30.0, 1e4])
def test_both_passes_round_large_scores_alike(instruction_set, seq_q, scale):
    dv = run(*CPU.qkv(2, seq_q, 100, dtype=torch.float32), scale=scale)["v"]
    # The backward pass's weights sum to 1 in each row.
    torch.testing.assert_close(dv.sum(1), torch.full((2, 2, 64), float(seq_q)), rtol=1e-6, atol=0)


def test_a_huge_softcap_changes_nothing(instruction_set):
    qkv = CPU.qkv(1, 70, dtype=torch.float32)
    check(*qkv, softcap=1e6)
    torch.testing.assert_close(run(*qkv, softcap=3e38), run(*qkv))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}, {"causal": "bottom_right"}], ids=str)
def test_dq_survives_a_large_mean_in_k_and_v(dtype, options):
    q, k, v = (torch.rand(1, length, 1, 64).to(dtype) for length in (64, 4096, 4096))
    dout = torch.rand(q.shape).to(dtype)
    ours = check(q, k, v, out_gradient=dout, **options)["q"]
    # The plain formula is poor here too, so the accuracy rule alone would let a useless dQ pass.
    exact = run(q.double(), k.double(), v.double(), upstream=[dout], **options)["q"]
    assert (ours - exact).norm() < (0.01 if dtype == torch.bfloat16 else 1e-4) * exact.norm()


def bfloat16_qkv(*sizes, **more):
    return CPU.qkv(*sizes, **more, dtype=torch.bfloat16)


def test_only_bfloat16_goes_to_the_matrix_unit(matrix_unit):
    assert not any("amx" in family_for(dtype) for dtype in FLOATS if dtype != torch.bfloat16)


def test_every_remainder_on_the_matrix_unit(matrix_unit):
    test_every_remainder_of_a_vector_and_a_block(None, torch.bfloat16)
    for left in (0, 1, 30, 33):  # a product starts within a tile of keys, at an odd or an even one
        check(*bfloat16_qkv(1, 140, 171, heads=1, dim=48), window=(left, 2), kv_starts=CPU.ints([3]))


def test_all_options_on_the_matrix_unit(matrix_unit):
    test_all_options_at_once(None, torch.bfloat16)


def test_narrow_and_wide_sequences_in_one_call_to_the_matrix_unit(matrix_unit, many_threads):
    q, k, v = (x[0] for x in bfloat16_qkv(1, 330, heads=4, kv_heads=2, dim=40))
    check(q, k, v, cu_seqlens_q=CPU.ints([0, 2, 40, 41, 325]), causal=True)


@pytest.mark.parametrize("scale", [0.0, -0.125, 0.3, 30.0, 1e4])
def test_the_matrix_unit_does_not_round_the_scale_into_q(matrix_unit, scale):
    q, k, v = bfloat16_qkv(1, 40, 100)
    ours = check(q, k, v, scale=scale, out_gradient=torch.ones_like(q))
    exact = run(q.double(), k.double(), v.double(), scale=scale)
    torch.testing.assert_close(ours["lse"].double(), exact["lse"], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(ours["v"].float().sum(1), torch.full((1, 2, 64), 40.0), rtol=4e-3, atol=0)


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}, {"causal": "bottom_right"}], ids=str)
def test_dq_survives_a_large_mean_on_the_matrix_unit(matrix_unit, options):
    test_dq_survives_a_large_mean_in_k_and_v(torch.bfloat16, options)


def test_dq_survives_the_rounding_of_ds_when_keys_share_an_offset(matrix_unit):
    q, k, v = bfloat16_qkv(1, 64, 512, heads=1)
    k, dout = k + 30, torch.randn_like(q)
    ours = run(q, k, v, upstream=[dout])["q"]
    exact = run(q.double(), k.double(), v.double(), upstream=[dout])["q"]
    assert (ours - exact).norm() < 0.01 * exact.norm()


def test_a_nan_stays_in_its_row_on_the_matrix_unit(matrix_unit):
    q, k, v = bfloat16_qkv(1, 70, heads=1, dim=20)
    q[0, 33, 0, 19] = torch.nan
    results = run(q, k, v)
    for name in ("out", "q"):
        assert results[name].isnan().any(-1).flatten().nonzero().tolist() == [[33]]


def test_torch_and_the_matrix_unit_take_turns(matrix_unit, many_threads):
    qkv = bfloat16_qkv(1, 130, heads=3)
    calls = (foveal.attention, torch.nn.functional.scaled_dot_product_attention, lambda q, k, v: q @ k.mT)
    first, second = ([call(*qkv) for call in calls] for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_decoding_one_head_splits_its_keys(many_threads):
    q, k, v = CPU.qkv(1, 1, 5000, heads=2, kv_heads=1, dtype=torch.float32)
    assert foveal.explain(q, k, v).kernels == ("forward", "merge")
    check(q, k, v, sinks=torch.randn(2), kv_starts=CPU.ints([100]), mask=(torch.arange(5000) > 3000)[None])


@pytest.mark.parametrize("bias_shape", [(1, 1, 400, 400), (2, 1, 1, 400), (1, 2, 400, 1), (1, 1, 1, 1)])
def test_threads_share_a_bias_gradient_and_repeat(many_threads, bias_shape):
    qkv = CPU.qkv(2, 400, dim=16, dtype=torch.float32)
    options = {"bias": torch.randn(bias_shape), "causal": True, "deterministic": True}
    check(*qkv, **options)
    assert_same(run(*qkv, **options), run(*qkv, **options))


@pytest.mark.parametrize("empty", ["batch", "heads", "seq_q", "seq_kv"])
def test_nothing_to_compute_gives_zero_gradients(many_threads, empty):
    sizes = {"batch": 2, "heads": 2, "seq_q": 5, "seq_kv": 5} | {empty: 0}
    results = run(*CPU.qkv(**sizes, kv_heads=2), bias=torch.ones(1, 1, 1, 1))
    assert not any(results[name].any() for name in ("out", "q", "k", "v", "bias"))


def test_each_of_torchs_threads_gets_a_workspace(many_threads):
    def workspace(threads):
        torch.set_num_threads(threads)
        return foveal.explain(*CPU.qkv(60, 64)).workspace_bytes

    assert [workspace(threads) / workspace(1) for threads in (2, 3, 5)] == [2, 3, 5]


def test_other_python_threads_run_during_a_call(monkeypatch):
    computing, seen, over = [], threading.Event(), threading.Event()
    core_run = foveal._core.run

    def allocate(size, device):
        workspace = torch.empty(size, dtype=torch.uint8)
        computing.append(True)  # nothing but the kernels comes after this
        return workspace

    def run_and_note(*arguments):
        core_run(*arguments)
        computing.clear()

    def watch():
        while not over.wait(0.001):
            if computing:
                seen.set()

    monkeypatch.setattr(foveal._core, "run", run_and_note)
    foveal._core.set_workspace_allocator(allocate)
    qkv, interval, watcher = CPU.qkv(1, 1000), sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(1000)  # the watcher then runs only while the lock is given up
    watcher.start()
    try:
        assert any(foveal.attention(*qkv) is not None and seen.is_set() for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        over.set()
        watcher.join()


def test_one_long_head_on_any_number_of_threads(many_threads):
    qkv = CPU.qkv(1, 2100, heads=1, dim=4, dtype=torch.float32)
    options = {"causal": True, "deterministic": True}
    torch.set_num_threads(1)
    alone = run(*qkv, **options)
    for threads in (2, 4, 7):
        torch.set_num_threads(threads)
        shared = run(*qkv, **options)
        assert torch.equal(shared["out"], alone["out"])
        torch.testing.assert_close(shared, alone)
        assert_same(run(*qkv, **options), shared)


def test_workspace_is_linear_in_the_length(many_threads):
    def workspace(length):
        q, bias = torch.empty(1, length, 2, 64), torch.empty(1, 1, 1, length)
        plan = foveal.explain(q.requires_grad_(), q, q, bias=bias.requires_grad_(), dropout=0.1)
        return plan.workspace_bytes + plan.backward.workspace_bytes

    assert workspace(1 << 16) < 16 * workspace(1 << 12)
    assert workspace(1 << 16) < 4 * (1 << 16) * 2 * 64 * 4  # four times q


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_64k_tokens_train_in_little_memory():
    def kibibytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    length = 1 << 16
    q, k, v = CPU.qkv(1, length, heads=1, dim=4, dtype=torch.float32)
    options = {"bias": torch.randn(1, 1, 1, length), "window": (4096, 0)}
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = kibibytes("VmHWM")
    ours = run(q, k, v, **options)
    assert kibibytes("VmHWM") - before < 100 * 1024  # the scores would take 16 GiB; a bit for each, 512 MiB
    last = check(q[:, -8:], k, v, out_gradient=torch.ones(1, 8, 1, 4), wanted="q", **options)
    for name in ("out", "q"):
        torch.testing.assert_close(ours[name][:, -8:], last[name])
