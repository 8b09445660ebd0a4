"""`lmcache-ascend prepare`: installs the engine that runs on the fake NPU, with no CUDA package.

It imports the standard library alone, since it is the first thing to run in a new environment.
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from lmcache_ascend.install import installed_version

TORCH_VERSION = "2.13.0"
PYTHONS = ((3, 11), (3, 12))  # the versions that both vLLM and vllm-ascend have wheels for


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend prepare",
        description="Install vLLM, vllm-ascend, LMCache and a CPU build of torch (3 GB) into this "
        "virtual environment, for the demo and tests on a machine with no NPU.",
    )
    parser.parse_args(argv)
    if problem := _unsuitable():
        print(f"lmcache-ascend prepare: {problem}", file=sys.stderr)
        return 1
    try:
        _install_tools()
        _install_torch()
        _uv_install(
            "-r", "engine.txt", "--overrides", "overrides.txt", "--excludes", "excludes.txt"
        )
    except subprocess.CalledProcessError as error:
        print(f"lmcache-ascend prepare: this failed: {shlex.join(error.cmd)}", file=sys.stderr)
        return 1
    return 0


def _unsuitable() -> str | None:
    if installed_version("torch-npu"):
        return "torch-npu is installed, so this environment has an engine, which is left as it is."
    if sys.prefix == sys.base_prefix:
        return "this replaces torch and vLLM, so run it in a virtual environment of its own."
    if sys.platform != "linux":
        return "vllm-ascend needs Linux."
    if sys.version_info[:2] not in PYTHONS:
        return f"the engine needs Python 3.11 or 3.12, and this is {platform.python_version()}."
    return None


def _install_tools() -> None:
    if not installed_version("pip"):
        _python("ensurepip")
    # Only uv can leave out a dependency.
    _python("pip", "install", "--quiet", "uv>=0.10")


def _install_torch() -> None:
    wanted = f"{TORCH_VERSION}+cpu"
    if installed_version("torch") == wanted:
        return
    print(f"Installing torch {wanted}", flush=True)
    try:  # pip's configuration may name a folder or an index that has it
        _python("pip", "install", "--quiet", f"torch=={wanted}", stderr=subprocess.DEVNULL)
    except subprocess.CalledProcessError:
        _uv_install("--torch-backend", "cpu", f"torch=={wanted}")


def uv_environment() -> dict[str, str]:
    """This process's environment, with pip's index for uv, which reads none of pip's settings."""
    environment = dict(os.environ)
    if not {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & environment.keys() and (mirror := _pip_mirror()):
        environment["UV_DEFAULT_INDEX"] = mirror
    return environment


def _uv_install(*arguments: str) -> None:
    command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, *arguments]
    subprocess.run(command, cwd=_requirements(), env=uv_environment(), check=True)


def _pip_mirror() -> str:
    command = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    configured = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return os.environ.get("PIP_INDEX_URL") or configured.strip()


def _requirements() -> Path:
    package = Path(__file__).resolve().parents[1]
    shipped = package / "requirements"
    return shipped if shipped.is_dir() else package.parent / "requirements"


def _python(*arguments: str, stderr: int | None = None) -> None:
    subprocess.run([sys.executable, "-m", *arguments], stderr=stderr, check=True)
