import subprocess
import sys
from pathlib import Path

import pytest

from lmcache_ascend import install
from lmcache_ascend.cli import prepare

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("found", "state"), [(None, "is not installed"), ("0.4.4", "0.4.4 is")])
def test_a_missing_or_wrong_lmcache_comes_with_its_command(monkeypatch, found, state):
    monkeypatch.setattr(install, "installed_version", lambda name: found)
    message = install.lmcache_problem()
    assert state in message
    assert message.endswith(" -m pip install --no-deps lmcache==0.5.7.post1")


def test_the_check_passes_here_without_importing_anything_heavy():
    code = (
        "import sys, lmcache_ascend.install as i, lmcache_ascend.cli.prepare;"
        "print(i.lmcache_problem(), {'lmcache', 'torch', 'yaml'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None set()\n"


@pytest.mark.parametrize("file", ["pyproject.toml", "requirements/engine.txt", "docs/install.md"])
def test_every_place_names_the_same_lmcache(file):
    text = (ROOT / file).read_text()
    assert text.count("lmcache==") == text.count(f"lmcache=={install.LMCACHE_VERSION}") > 0


@pytest.fixture
def commands(monkeypatch):
    """What `prepare` runs in an empty environment whose pip has a mirror but no CPU torch."""
    ran = []

    def run(command, **options):
        ran.append((" ".join(command[2:]), options.get("env", {}).get("UV_DEFAULT_INDEX")))
        if command[2] == "pip" and command[-1].startswith("torch"):
            raise subprocess.CalledProcessError(1, command)
        return subprocess.CompletedProcess(command, 0, "https://mirror.invalid/simple\n")

    for name in ("PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(prepare.subprocess, "run", run)
    monkeypatch.setattr(prepare, "installed_version", {"pip": "25"}.get)
    monkeypatch.setattr(prepare, "PYTHONS", (sys.version_info[:2],))
    monkeypatch.setattr(sys, "base_prefix", "/elsewhere")
    return ran


def test_prepare_falls_back_to_uv_for_a_cpu_torch(commands):
    assert prepare.main([]) == 0
    (torch, mirror), (engine, _) = [each for each in commands if each[0].startswith("uv")]
    assert torch.endswith("--torch-backend cpu torch==2.13.0+cpu")
    assert engine.endswith("--excludes excludes.txt")
    assert mirror == "https://mirror.invalid/simple"


def test_prepare_leaves_an_ascend_image_and_the_system_python_alone(commands, monkeypatch, capsys):
    monkeypatch.setattr(sys, "base_prefix", sys.prefix)
    assert prepare.main([]) == 1
    assert "virtual environment" in capsys.readouterr().err
    monkeypatch.setattr(prepare, "installed_version", {"torch-npu": "2.9.0"}.get)
    assert prepare.main([]) == 1
    assert "torch-npu is installed" in capsys.readouterr().err
    assert commands == []
