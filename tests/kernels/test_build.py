"""The builder and CMakeLists.txt, run by the real CMake on a stand-in for CANN that uses g++."""

import os
import subprocess

import pytest

from lmcache_ascend.npu import build, kernel
from lmcache_ascend.testing import emulator

pytestmark = pytest.mark.fake_npu

RULES = """
if(NOT CMAKE_BUILD_TYPE OR NOT CMAKE_GENERATOR STREQUAL "Unix Makefiles")
  message(FATAL_ERROR "CANN cannot build this way")
endif()
if(SOC_VERSION STREQUAL "ascend910_9363")
  message(FATAL_ERROR "CANN 9.1 does not know this chip")
endif()
set(CMAKE_SKIP_RPATH TRUE)
file(WRITE ${{ASCEND_CANN_PACKAGE_PATH}}/soc ${{SOC_VERSION}})
function(ascendc_library name kind source)
  add_library(${{name}} ${{kind}} ${{source}})
  target_include_directories(${{name}} PUBLIC {include})
  set_target_properties(${{name}} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/lib)
endfunction()
"""


@pytest.fixture
def cann(tmp_path, monkeypatch):
    root = tmp_path / "cann"
    rules = root / "compiler/tikcpp/ascendc_kernel_cmake/ascendc.cmake"
    rules.parent.mkdir(parents=True)
    rules.write_text(RULES.format(include=build.source_dir() / "emulator/include"))
    (root / "lib64").symlink_to(emulator.build())
    monkeypatch.setenv("ASCEND_HOME_PATH", str(root))
    monkeypatch.delenv("SOC_VERSION", raising=False)
    return root


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "LIBRARY_DIR", tmp_path / "a folder")
    monkeypatch.delenv(kernel.LIBRARY_VARIABLE, raising=False)
    return build.LIBRARY_DIR


def assert_fails(reason, **options):
    with pytest.raises(build.BuildError, match=reason):
        build.build_kernel(**options)
    with pytest.raises(kernel.KernelUnavailable, match=reason):
        kernel.find_library()


@pytest.mark.slow
def test_what_it_builds_is_found_and_copies(npu, cann, output):
    from tests.npu.bench import survey

    assert_fails("neither an A2 nor an A3", soc_version="ascend310p3")
    assert build.main(["--soc-version", "Ascend910_9363"]) == 0
    assert (cann / "soc").read_text() == "ascend910_9391"
    assert sorted(os.listdir(output)) == [build.KERNEL, build.LAUNCHER]
    dynamic = subprocess.check_output(["readelf", "-d", output / build.LAUNCHER], text=True)
    assert "path: [$ORIGIN]" in dynamic
    assert kernel.find_library() == output / build.LAUNCHER
    assert {trial.problem for trial in survey(npu.device)} == {None}


@pytest.mark.slow
def test_the_chip_is_given_or_asked_of_the_runtime_or_assumed(cann, output, monkeypatch):
    def soc(**options):
        with pytest.raises(build.BuildError, match="did not produce"):
            build.build_kernel(**options)
        return commands[-2][-1].removeprefix("-DSOC_VERSION=")

    commands = []
    monkeypatch.setattr(build, "_cmake", lambda arguments, environ: commands.append(arguments))
    assert soc() == "ascend910b1"
    (cann / "lib64").unlink()
    assert soc() == "ascend910b1"
    (cann / "lib64").mkdir()
    source = 'extern "C" const char* aclrtGetSocName() { return "Ascend910_9382"; }'
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", cann / "lib64/libascendcl.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert soc() == "ascend910_9391"
    monkeypatch.setenv("SOC_VERSION", "Ascend910B4")
    assert soc() == "ascend910b1"
    assert soc(soc_version="ascend910_9391") == "ascend910_9391"


@pytest.mark.slow
def test_a_cann_without_the_toolkit(cann, output):
    next(cann.glob("compiler/**/ascendc.cmake")).unlink()
    assert_fails("No ascendc.cmake", soc_version="ascend910b1")


def test_no_cann(output, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "missing"))
    assert_fails("CANN was not found")
    assert build.main([]) == 1
    assert "CANN was not found" in capsys.readouterr().err


def test_no_cmake(cann, output, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_fails("cmake was not found", soc_version="ascend910b1")


def test_the_older_910_is_not_taken_for_an_a2(cann, output):
    assert_fails("neither an A2 nor an A3", soc_version="Ascend910B")


def test_an_a5_is_known_as_itself(cann, output):
    assert_fails("is an A5", soc_version="Ascend950PR_9599")


def test_an_output_that_cannot_be_written(cann, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(build.BuildError, match="cannot build into"):
        build.build_kernel(tmp_path / "file" / "lib")
