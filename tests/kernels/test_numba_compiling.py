"""The code that Numba generates for each instruction set, its cache, and who pays for importing Numba."""

import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F

from sidebranch_kernels import cache, processor
from sidebranch_kernels.numba_ops import launching, rowwise

pytestmark = pytest.mark.skipif(processor.find_target() is None, reason="the CPU kernels cannot run here")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles on x86 for other processors")
@pytest.mark.parametrize(
    ("name", "cpu", "instruction", "count"),
    [
        ("AVX2", "haswell", r"vfmadd\w+ps\s.*%ymm", 12),
        ("AVX512", "skylake-avx512", r"vfmadd\w+ps\s.*%zmm", 24),
        ("AVX512_BF16", "znver4", r"vdpbf16ps\s.*%zmm", 24),
        ("AMX", "sapphirerapids", r"tdpbf16ps\s", 3),
        ("NEON", "haswell", r"fmla\sv\d+\.4s", 24),
    ],
)
def test_the_inner_loops_have_a_whole_tile_of_multiply_adds_and_spill_no_vector(name, cpu, instruction, count):
    features = getattr(processor, name.replace("NEON", "AVX2")).features
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    output = subprocess.check_output([sys.executable, "-m", "testing.cpu_targets", name], env=environment, text=True)
    matmul, attention, _ = output.split("\f")
    for assembly in (matmul, attention):
        loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbnz\t\w+,)\s\1$", assembly, re.MULTILINE)
        tiles = [body for _, body in loops if len(re.findall(instruction, body)) >= count]
        assert tiles
        assert not [body for body in tiles if re.search(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)|st[rp]\tq", body)]


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Starts from an empty cache folder, and returns the list of kernels that get compiled."""
    compiled, original = [], launching.Kernel.compile
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(launching.Kernel, "compile", lambda *both: compiled.append(both) or original(*both))
    return compiled


def run_as_a_new_process():
    gate_up, out = torch.linspace(-3, 3, 40).view(2, 20), torch.empty(2, 10)
    launching.Kernel(rowwise._gated_activation._function)(out, gate_up, 2, 10, False)
    torch.testing.assert_close(out, F.silu(gate_up[:, :10]) * gate_up[:, 10:])


def test_a_kernel_is_compiled_once_for_each_processor_version_and_setting(builds, monkeypatch):
    changes = [
        (launching.llvm, "get_host_cpu_name", lambda: "another"),
        (launching.numba, "__version__", "0"),
        (launching, "_SOURCE", "edited"),
        (launching.numba.config, "OPT", type(launching.numba.config.OPT)(0)),
        (launching, "TARGET", launching.TARGET._replace(registers=0)),
    ]
    run_as_a_new_process()
    for count, change in enumerate(changes, 1):
        run_as_a_new_process()
        assert len(builds) == count
        monkeypatch.setattr(*change)
        run_as_a_new_process()
        assert len(builds) == count + 1


def test_a_process_keeps_its_own_kernels_when_the_package_is_upgraded_under_it(builds, tmp_path, monkeypatch):
    run_as_a_new_process()
    (upgraded := tmp_path / "cache.py").write_text("# another release")
    monkeypatch.setattr(cache, "__file__", str(upgraded))
    assert cache.source_digest() != launching._SOURCE
    run_as_a_new_process()
    assert len(builds) == 1


@pytest.mark.parametrize(("setting", "value"), [("DISABLE_JIT", 1), ("CPU_FEATURES", ""), ("ENABLE_AVX", 0)])
def test_a_setting_that_forbids_compiling_is_refused_even_for_a_cached_kernel(setting, value, monkeypatch):
    """Otherwise the check at first use would pass, and a kernel that is not cached would fail in mid-call."""
    if setting != "DISABLE_JIT" and not processor.has_bfloat16_instructions():
        pytest.skip("only the bfloat16 instructions need Numba's consent")
    run_as_a_new_process()
    monkeypatch.setattr(launching.numba.config, setting, value)
    with pytest.raises(RuntimeError, match=f"NUMBA_{setting}"):
        run_as_a_new_process()


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[: len(whole) // 2], lambda whole: whole[:500] + bytes(len(whole) - 500)],
    ids=["empty", "cut short", "zeroed"],
)
def test_damaged_code_in_the_cache_is_built_again_and_once(damage, builds):
    run_as_a_new_process()
    [file] = cache.cache_folder().iterdir()
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        run_as_a_new_process()
        assert len(builds) == 2


@pytest.mark.parametrize(
    ("opened", "mode", "is_loaded"),
    [
        ("file", 0o755, True),
        ("file", 0o757, False),
        ("folder", 0o500, True),
        ("folder", 0o777, False),
        ("folder", 0o1777, False),
        ("folder", 0o770, False),
        ("parent", 0o777, False),
        ("parent", 0o1777, True),
        ("owner", 0o755, False),
    ],
)
def test_code_that_another_user_could_have_written_is_not_loaded(opened, mode, is_loaded, builds, monkeypatch):
    cache.cached_code("a kernel", lambda: b"stored")
    [file] = cache.cache_folder().iterdir()
    {"folder": file.parent, "parent": file.parents[1]}.get(opened, file).chmod(mode)
    if opened == "owner":
        if os.geteuid():
            pytest.skip("only root can give a file to another user")
        os.chown(file, 12345, 12345)
    monkeypatch.setattr(cache, "_is_own_group", lambda _: False)
    assert cache.cached_code("a kernel", lambda: b"built") == (b"stored" if is_loaded else b"built")


@pytest.mark.parametrize("home", ["not a folder", "none"])
def test_neither_a_compiler_nor_a_writable_cache_is_needed(home, builds, tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("PATH", "")
    if home == "none":
        monkeypatch.delenv("XDG_CACHE_HOME")
        monkeypatch.setattr("os.path.expanduser", lambda path: path)
    run_as_a_new_process()
    assert len(builds) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_a_compilation_can_compile(builds, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    (thread := threading.Thread(target=run_as_a_new_process)).start()
    while not builds:
        time.sleep(0.001)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            monkeypatch.setattr(launching, "_SOURCE", "the child's")
            run_as_a_new_process()
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_compiler_that_swallows_exceptions_loses_no_interrupt(builds):
    def build():
        with suppress(KeyboardInterrupt):
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
        return b"code"

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            cache.cached_code("a kernel", build)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_all_the_work_is_done_if_openmp_starts_fewer_threads_than_asked(monkeypatch):
    parallel = processor.find_openmp()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    monkeypatch.setattr(launching, "find_openmp", lambda: lambda entry, frame, *_: parallel(entry, frame, 1, 0))
    run_as_a_new_process()


def test_a_gpu_user_and_the_client_never_import_numba():
    program = """
import sys, torch, sidebranch.cli.app, sidebranch.api.loading, sidebranch.rewards.remote, sidebranch.runtime.loading
from sidebranch.runtime.placement import Placement
for backend in ("torch", "triton")[: 1 + (sys.platform == "linux")]:
    placement = Placement(torch.device("cuda"), torch.bfloat16, backend)
    assert placement.ops is placement.hosted_ops
assert not {"numba", "llvmlite"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
