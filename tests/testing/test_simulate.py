"""`lmcache-ascend simulate`, and the pytest plugin as a user's own project sees it."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.fake_npu

SIMULATE = [os.path.join(os.path.dirname(sys.executable), "lmcache-ascend"), "simulate"]


def plain_environment(**added):
    simulated = ("PYTHONPATH", "FAKE_NPU_SWITCHES", "LMCACHE_ASCEND_KERNEL_LIBRARY")
    return {name: value for name, value in os.environ.items() if name not in simulated} | added


def run(*command, cwd=None, **env):
    return subprocess.run(
        command, env=plain_environment(**env), cwd=cwd, capture_output=True, text=True
    )


@pytest.fixture
def real_torch_npu(tmp_path):
    """A folder for PYTHONPATH, with a torch_npu that is not ours."""
    (tmp_path / "vendor/torch_npu").mkdir(parents=True)
    (tmp_path / "vendor/torch_npu/__init__.py").touch()
    return str(tmp_path / "vendor")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE),
        (["no-such-command-anywhere"], 127),
    ],
)
def test_the_exit_status_passes_through(command, status):
    assert run(*SIMULATE, "--", *command).returncode == status


def test_a_signal_reaches_the_command():
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*SIMULATE, "--", "sh", "-c", script], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"ready\n"
        child.terminate()
        assert child.wait(60) == 9


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [([], "name the command"), (["--devices", "0", "--", "true"], "1 to 16 devices")],
)
def test_bad_arguments_are_explained(arguments, complaint):
    result = run(*SIMULATE, *arguments)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_a_real_torch_npu_is_never_shadowed(real_torch_npu):
    result = run(*SIMULATE, "--", "echo", "ran", PYTHONPATH=real_torch_npu)
    assert (result.returncode, result.stdout) == (1, "")
    assert "never takes its place" in result.stderr


def test_importing_the_package_activates_nothing():
    script = "import lmcache_ascend.testing, importlib.util as u; print(u.find_spec('torch_npu'))"
    assert run(sys.executable, "-c", script).stdout == "None\n"


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torch", "torch_npu", "lmcache_ascend.testing.fake.streams"])
def test_a_grandchild_has_the_chosen_devices_whatever_it_imports_first(first):
    script = (
        f"import {first}, torch, ctypes, sys; ctypes.CDLL('libascendcl.so');"
        "print(torch.npu.device_count(), torch.npu.get_soc_version(),"
        " torch.ones(3, device='npu:3').sum().item(), {'vllm', 'triton'} & set(sys.modules))"
    )
    options = ["--chip", "a3", "--devices", "4"]
    result = run(*SIMULATE, *options, "--", "sh", "-c", f'python -c "{script}"; true')
    assert result.stdout == "4 250 3.0 set()\n", result.stderr


@pytest.fixture
def project(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["lmcache_ascend.testing.fixtures"]')
    (tmp_path / "test_mine.py").write_text(
        "import pytest\n"
        "def test_anywhere(): pass\n"
        "@pytest.mark.fake_npu\n"
        "def test_fault(npu): npu.set(refuse_register=1)\n"
    )
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "hardware", "outcome"),
    [
        ([], False, "2 passed"),
        ([], True, "pass --npu"),
        (["--npu"], False, "needs the real torch_npu"),
        (["--npu"], True, "1 passed, 1 deselected"),
    ],
)
def test_the_plugin_picks_the_device(project, real_torch_npu, options, hardware, outcome):
    env = {"PYTHONPATH": real_torch_npu} if hardware else {}
    result = run(sys.executable, "-m", "pytest", *options, cwd=project, **env)
    assert outcome in result.stdout + result.stderr
