"""The examples run, and do what they say."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def test_training_follows_the_plain_formula(backend, monkeypatch, capsys):
    backend.only_on("cpu", "cuda")
    monkeypatch.setattr(sys, "argv", ["train_transformer.py", "--device", backend.device])
    runpy.run_path(str(EXAMPLES / "train_transformer.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    ours, plain = ([float(row[column]) for row in rows] for column in (1, 2))
    # The GPU trains in bfloat16, where the two runs round differently.
    assert ours == pytest.approx(plain, abs=0.05 if backend.name == "cuda" else 0.001)
    assert ours[-1] < ours[0] / 4


def test_the_cpp_example(tmp_path):
    library = ROOT / "build" / "libfoveal_core.a"
    if not library.exists():
        pytest.skip("needs a CMake build in build/")
    program = tmp_path / "attention"
    sources = [f"-I{ROOT / 'include'}", EXAMPLES / "attention.cpp", library]
    subprocess.run(["c++", "-std=c++20", *sources, "-pthread", "-ldl", "-o", program], check=True)
    printed = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    gradients = [sum(1 / (i + 1) for i in range(j, 4)) for j in range(4)]
    assert printed.splitlines() == [f"out {n / 2:.3f}, gradient of v {gradients[n]:.3f}" for n in range(4)]
