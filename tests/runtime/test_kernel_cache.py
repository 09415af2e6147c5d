"""The compiler and its cache, with the real NVRTC and real processes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from foveal import _core
from foveal._runtime import _cache

runtime = _core.runtime

SOURCE = """
#include "ptx/thread.cuh"
struct Params { int* out; };
FOVEAL_KERNEL(probe, Params, 32, 1) { params.out[foveal::ptx::thread_index()] = %d; }
"""

# Loads the extension alone, which spares each process the import of torch.
CHILD = f"""
import hashlib, importlib.util, os, resource, signal, threading
spec = importlib.util.spec_from_file_location("_core", {_core.__file__!r})
spec.loader.exec_module(core := importlib.util.module_from_spec(spec))
runtime = core.runtime
def build(value=1, capability=90):
    return hashlib.sha256(runtime.cubin("probe", {SOURCE!r} % value, capability)).hexdigest()
"""
REPORT = "print(build(), runtime.compile_count())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    try:
        monkeypatch.setenv("FOVEAL_NVRTC", runtime.compiler().path)
    except RuntimeError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "new" / "cache"))
    monkeypatch.delenv("FOVEAL_LINEINFO", raising=False)
    return tmp_path / "new" / "cache"


def start(code=REPORT):
    command = [sys.executable, "-B", "-c", CHILD + code]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    digest, compiles = out.split()
    return digest, int(compiles)


def run(code=REPORT):
    return finish(start(code))


def test_a_second_process_compiles_nothing_even_after_the_folder_moves(folder, monkeypatch):
    cubin, compiles = run()
    assert compiles == 1
    assert folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(folder.rename(folder.with_name("moved"))))
    assert run() == (cubin, 0)


def test_the_source_the_target_and_the_options_each_make_another_entry(folder):
    _, compiles = run(
        "all = {build(), build(value=2), build(capability=80), build()}\n"
        "os.environ['FOVEAL_LINEINFO'] = '1'\n"
        "assert len(all | {build()}) == 4\n" + REPORT
    )
    assert compiles == len(_cache.entries()) == 4


def test_eight_processes_share_an_empty_cache(folder):
    results = [finish(process) for process in [start() for _ in range(8)]]
    assert len(list(folder.iterdir())) == 1
    assert {(cubin, 0) for cubin, _ in results} == {run()}


def test_threads_that_want_one_kernel_compile_it_once(folder):
    before = runtime.compile_count()
    with ThreadPoolExecutor(8) as pool:
        cubins = set(pool.map(lambda _: runtime.cubin("probe", SOURCE % 77), range(8)))
    assert [cubin[:4] for cubin in cubins] == [b"\x7fELF"]
    assert runtime.compile_count() == before + 1


def test_a_fork_during_a_compile_leaves_the_child_able_to_compile(folder):
    run(
        "thread = threading.Thread(target=build)\n"
        "thread.start()\n"
        "while runtime.compile_count() == 0: pass\n"
        "if os.fork() == 0:\n"
        "    signal.alarm(60)\n"
        "    os._exit(build() == build(value=2))\n"
        "assert os.wait()[1] == 0\n" + REPORT
    )
    assert len(_cache.entries()) == 2


def ahead(values, threads):
    return f"runtime.compile_ahead([('probe', {SOURCE!r} % n) for n in {values}], 90, {threads})\n"


UNTIL_STORED = """
import glob, time
while len(glob.glob(runtime.cache_folder() + "/*.cubin")) < %d: time.sleep(0.001)
"""


def test_kernels_compiled_ahead_serve_later_calls_and_a_failure_stops_no_other(folder):
    broken = "runtime.compile_ahead([('probe', 'no source')], 90, 1)\n"
    digest, compiles = run(broken + ahead([1, 2, 3], 2) + UNTIL_STORED % 3 + REPORT)
    assert compiles == 0
    assert _cache.clear() == 3
    assert run() == (digest, 1)


def test_a_process_ends_cleanly_while_it_compiles_ahead(folder):
    run(ahead(range(2000), 2) + UNTIL_STORED % 2 + "print(0, 0)")
    assert len(_cache.entries()) < 2000
    assert all(path.suffix == ".cubin" for path in _cache.entries())


KILLED_IN_SECOND_COMPILE = "while runtime.compile_count() < 2: pass\nos.kill(os.getpid(), signal.SIGKILL)"
FULL_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"


def test_a_process_killed_while_it_writes_leaves_no_entry(folder):
    no_core = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    victim = start(no_core + "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n" + FULL_DISK + REPORT)
    victim.communicate()
    assert victim.returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in folder.iterdir()] == [1000]
    assert run()[1] == 1
    assert _cache.clear() == 2


def test_eight_processes_carry_on_past_a_killed_one_and_a_cut_entry(folder):
    both = "print(build() + build(value=2), runtime.compile_count())"
    victim = start("build(); threading.Thread(target=build, args=[2]).start()\n" + KILLED_IN_SECOND_COMPILE)
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:500])
    found = {finish(process)[0] for process in [start(both) for _ in range(8)]}
    _cache.clear()
    assert found == {run(both)[0]}


def test_a_full_folder_is_left_clean_and_memory_serves(folder):
    assert run(FULL_DISK + "build()\n" + REPORT)[1] == 1
    assert not list(folder.iterdir())


def test_storing_in_a_full_folder_raises_and_can_be_tried_again(folder):
    _, compiles = run(
        f"store = lambda: runtime.store('probe', {SOURCE % 1!r}, 90)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))\n"
        "try: store(); raise SystemExit('no error')\n"
        f"except OSError as error: assert 'cannot be stored in {folder};' in str(error), error\n"
        "assert not os.listdir(runtime.cache_folder())\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))\n"
        "store()\n" + REPORT
    )
    assert compiles == 1 and run()[1] == 0


def test_a_read_only_folder_is_read_and_memory_serves_the_rest(folder):
    run()
    folder.chmod(0o555)
    # The administrator can write anywhere, so it becomes nobody, from inside the folder.
    _, compiles = run(
        f"os.chdir({str(folder)!r}); os.environ['FOVEAL_CACHE_DIR'] = '.'; runtime.compiler()\n"
        "if os.geteuid() == 0: os.seteuid(65534)\n"
        "build(value=2), build(value=2)\n" + REPORT
    )
    folder.chmod(0o700)
    assert compiles == len(_cache.entries()) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"ELF", b"ELG", 1)),
        lambda path: path.chmod(0o666),
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
    ids=["empty", "cut short", "one bit", "writable by others", "a pipe"],
)
def test_an_entry_that_cannot_be_trusted_is_replaced(folder, damage):
    cubin, _ = run()
    damage(*folder.iterdir())
    assert run() == (cubin, 1)
    assert run() == (cubin, 0)


def test_a_sound_entry_under_another_kernels_name_is_not_used(folder):
    cubin, _ = run()
    (first,) = folder.iterdir()
    run("print(build(value=2), 0)")
    (second,) = set(folder.iterdir()) - {first}
    second.replace(first)
    assert run() == (cubin, 1)


def test_clearing_spares_other_files(folder):
    run()
    (folder / "mine.cubin").write_text("not foveal's")
    assert _cache.clear() == 1
    assert [path.name for path in folder.iterdir()] == ["mine.cubin"]


def test_a_failed_compile_shows_the_log_and_stores_nothing(folder):
    with pytest.raises(RuntimeError, match=r"(?s)could not compile broken.*no_such_name"):
        runtime.cubin("broken", "int x = no_such_name;")
    assert not _cache.entries()


def test_the_verbose_log_is_there_every_time(folder):
    for _ in range(2):
        assert "0 bytes spill stores" in runtime.compile_verbosely("probe", SOURCE % 1)[1]


def test_a_gpu_that_the_compiler_lacks_gets_the_first_of_its_generation(folder):
    if 100 not in runtime.compiler().capabilities:
        pytest.skip("this NVRTC is older than Blackwell")
    assert [runtime.target(capability) for capability in (85, 100, 102, 104)] == ["sm_80", *["sm_100"] * 3]


def test_an_unfit_compiler_says_what_to_install(folder, monkeypatch):
    assert [runtime.target(capability) for capability in (80, 90)] == ["sm_80", "sm_90a"]
    with pytest.raises(RuntimeError, match=r"too new for a GPU of compute capability 3\.5\. Install"):
        runtime.target(35)
    with pytest.raises(RuntimeError, match=r"too old for a GPU of compute capability 99\.0\. Install"):
        runtime.target(990)
    monkeypatch.setenv("FOVEAL_NVRTC", str(folder / "absent.so"))
    assert "NVRTC was not found; install" in start().communicate()[1]
