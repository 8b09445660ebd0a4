"""Checks of what is installed, from metadata and files alone: a broken package cannot stop them."""

import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

import lmcache_ascend
from lmcache_ascend.cli.doctor.findings import Finding, info, problem, warning
from lmcache_ascend.install import installed_version, lmcache_problem

NO_ENGINE = (
    "Use an official vllm-ascend image. With no NPU, run `lmcache-ascend prepare` and then "
    "`lmcache-ascend simulate -- lmcache-ascend doctor`."
)
_ENGINE = ("torch", "torch-npu", "vllm", "vllm-ascend")
# The community plugin installs these files under the same package name. This project has none.
_PLUGIN_FILES = ("_build_info.py", "c_ops*.so", "libcache_kernels.so", "v1/__init__.py")
_PLUGIN_CURE = (
    "The community plugin has this package's name. Run `pip uninstall lmcache-ascend` until it "
    "finds none, delete what is listed here or take it off PYTHONPATH, and install again."
)


class _Pin(NamedTuple):
    by: str  # the package that needs this version
    version: str


def check() -> Iterator[Finding]:
    yield info("python", f"{platform.python_version()}, {sys.executable}")
    yield info("lmcache-ascend", f"{lmcache_ascend.__version__}, {lmcache_ascend.__path__[0]}")
    versions = {name: installed_version(name) for name in _ENGINE}
    for name, version in versions.items():
        yield info(name, version) if version else problem(name, "not installed", NO_ENGINE)
    if wrong := lmcache_problem():
        detail, _, command = wrong.partition(" Run: ")
        yield problem("lmcache", detail, command)
    else:
        yield info("lmcache", installed_version("lmcache"))
    yield from _mismatches({name: version for name, version in versions.items() if version})
    yield from _plugin_leftovers()


def _mismatches(versions: dict[str, str]) -> Iterator[Finding]:
    pins: dict[str, _Pin] = {}
    if "vllm-ascend" in versions:
        pins["vllm"] = _Pin("vllm-ascend", versions["vllm-ascend"])
        for requirement in metadata.requires("vllm-ascend") or ():
            if match := re.fullmatch(r"(torch|torch[-_]npu) ?===?(\S+)", requirement):
                pins[match[1].replace("_", "-")] = _Pin("vllm-ascend", match[2])
    if "torch-npu" in versions:
        pins.setdefault("torch", _Pin("torch-npu", versions["torch-npu"]))
    wrong = [
        f"{pin.by} {versions[pin.by]} goes with {name} {_release(pin.version)}, "
        f"not {versions[name]}"
        for name, pin in pins.items()
        if name in versions and _release(pin.version) != _release(versions[name])
    ]
    if wrong:
        cure = "Install the versions that go together, or start again from the official image."
        yield warning("versions", "\n".join(wrong), cure)
    elif len(versions) == len(_ENGINE):
        yield info("versions", "they go together")


def _release(version: str) -> str:
    return ".".join(re.findall(r"\d+", version)[:3])


def _plugin_leftovers() -> Iterator[Finding]:
    folders = {Path(entry, "lmcache_ascend").resolve() for entry in sys.path}
    folders.add(Path(lmcache_ascend.__path__[0]).resolve())
    found = [
        str(file)
        for folder in sorted(folders)
        for name in _PLUGIN_FILES
        for file in folder.glob(name)
    ]
    found += [
        f"lmcache-ascend {other.version} in {other.locate_file('')}"
        for other in metadata.distributions(name="lmcache-ascend")
        if not any(entry.name == "lmcache-ascend" for entry in other.entry_points)
    ]
    if found:
        yield warning("community plugin", "\n".join(found), _PLUGIN_CURE)
    if patched := _patched_sources():
        cure = "They import what this LMCache lacks. Reinstall vllm-ascend, or use a fresh image."
        yield warning("patched vllm-ascend", "\n".join(patched), cure)
    if not (found or patched):
        yield info("community plugin", "no leftovers")


def _patched_sources() -> list[str]:
    """The files of vllm-ascend that the community plugin's CacheBlend installer has edited."""
    spec = PathFinder.find_spec("vllm_ascend")
    return [
        str(source)
        for folder in (spec and spec.submodule_search_locations) or ()
        for source in sorted(Path(folder).glob("worker/*.py"))
        if re.search(rb"^\s*(from|import) lmcache", source.read_bytes(), re.M)
    ]
