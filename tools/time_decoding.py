"""Times attention_with_cache on a GPU: pages, uneven lengths and float8, each against its plain counterpart.

`foveal bench decode` times `attention` on the same shapes, against the peers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import foveal
from foveal.bench._timing import Timed, time_interleaved

HEADS, KV_HEADS, DIM = 32, 8, 128
TOLERANCE = 0.01  # of the relative error: a few roundings of bfloat16


def step(
    lens: list[int], page_size: int = 0, stored: torch.dtype = torch.bfloat16, queries: int = 1
) -> Callable[[], Any]:
    """One checked call. Pages lie in a random order."""
    batch, size = len(lens), page_size or max(lens)
    counts = torch.tensor([-(-length // size) for length in lens], device="cuda")
    pages = int(counts.sum())
    table = torch.zeros(batch, int(counts.max()), dtype=torch.int32, device="cuda")
    order = (torch.randperm if page_size else torch.arange)(pages, dtype=torch.int32, device="cuda")
    table[torch.arange(table.shape[1], device="cuda") < counts[:, None]] = order
    k, v = (
        torch.randn(pages, size, KV_HEADS, DIM, dtype=torch.bfloat16, device="cuda").to(stored) for _ in "kv"
    )
    q = torch.randn(batch, queries, HEADS, DIM, dtype=torch.bfloat16, device="cuda")
    cache_lens = torch.tensor(lens, dtype=torch.int32, device="cuda")
    call = partial(
        foveal.attention_with_cache, q, k, v, cache_lens, page_table=table if page_size else None, causal=True
    )
    for b in (0, batch - 1):
        own = table[b, : counts[b]].long()
        keys, values = (
            x.view(torch.uint8)[own].view(stored).flatten(0, 1)[None, : lens[b]].float() for x in (k, v)
        )
        exact = foveal.reference(q[b, None, -8:].float(), keys, values, causal=True)
        error = (call()[b, -8:] - exact).norm() / exact.norm()
        if not error < TOLERANCE:
            raise SystemExit(f"The result is wrong, by {error:.3g} of its size.")
    return call


def compare(title: str, **calls: Callable[[], Any]) -> None:
    """The first is the baseline."""
    timings = time_interleaved({name: Timed(call) for name, call in calls.items()}, "cuda", 0.1)
    times = {name: timing.gpu_us or 0 for name, timing in timings.items()}
    first = next(iter(times.values()))
    print(title, *(f"| {name} {us:.1f} us {first / us:.2f}x" for name, us in times.items()), flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA GPU.")
    for title, lens in (("64 x 8k", [8192] * 64), ("1 x 128k", [131072]), ("8 x 1k", [1024] * 8)):
        compare(
            title,
            contiguous=step(lens),
            pages_of_16=step(lens, 16),
            pages_of_1=step(lens, 1),
            float8=step(lens, stored=torch.float8_e4m3fn),
        )
    uneven = [65536] + [1024] * 63
    compare("64k among 63 x 1k", even=step([sum(uneven) // 64] * 64, 16), uneven=step(uneven, 16))
    compare("64 x 8k, pages of 16", **{f"{n}_queries": step([8192] * 64, 16, queries=n) for n in (1, 4, 16)})
    chunk = step([8192] * 2, 16, queries=2048)
    q, k, v = (
        torch.randn(2, n, h, DIM, dtype=torch.bfloat16, device="cuda")
        for n, h in ((2048, HEADS), (8192, KV_HEADS), (8192, KV_HEADS))
    )
    compare(
        "2 chunks of 2k in 8k", attention=partial(foveal.attention, q, k, v, causal=True), pages_of_16=chunk
    )


if __name__ == "__main__":
    main()
