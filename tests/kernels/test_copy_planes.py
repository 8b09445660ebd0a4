"""The kernel passes sweep.cpp in strict mode, under AddressSanitizer and UBSan."""

import subprocess
from pathlib import Path

import pytest

from lmcache_ascend.npu.build import LAUNCHER
from lmcache_ascend.testing import emulator

pytestmark = pytest.mark.slow

SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Werror"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder, program = emulator.build(SANITIZERS), tmp_path_factory.mktemp("sweep") / "sweep"
    source = Path(__file__).with_name("sweep.cpp")
    emulator.compile_against(folder, [source], program, [*SANITIZERS, f"-l:{LAUNCHER}"])
    # The leak checker needs ptrace, which many containers forbid.
    environ = {"LD_LIBRARY_PATH": str(folder), "ASAN_OPTIONS": "detect_leaks=0"}
    return lambda cores: subprocess.run(
        [program, str(cores)], env=environ, capture_output=True, text=True
    )


@pytest.mark.parametrize("cores", [1, 40, 48])
def test_rows_of_every_size_alignment_and_distance(sweep, cores):
    result = sweep(cores)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "83 layouts\n")
