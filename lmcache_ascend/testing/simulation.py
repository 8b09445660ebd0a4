"""Switches the fake NPU on, for this process or for its subprocesses."""

import importlib
import importlib.machinery
import importlib.metadata
import os
import sys
from pathlib import Path

from lmcache_ascend.testing import emulator

CHIPS = ("a2", "a3")
MAX_DEVICES = 16
NO_USAGE_REPORTS = {"VLLM_NO_USAGE_STATS": "1", "LMCACHE_TRACK_USAGE": "false"}

# Holds `torch_npu`, and the entry point through which `import torch` finds it.
_SITE = str(Path(__file__).resolve().with_name("site"))
_SWITCHES = "FAKE_NPU_SWITCHES"
_KERNEL_LIBRARY = "LMCACHE_ASCEND_KERNEL_LIBRARY"


class SimulationError(RuntimeError):
    """The fake NPU cannot be used here."""


def is_simulated() -> bool:
    """Whether `import torch` gives, or gave, this process the fake NPU."""
    return _SITE in sys.path


def has_real_torch_npu() -> bool:
    elsewhere = [entry for entry in sys.path if entry != _SITE]
    spec = importlib.machinery.PathFinder.find_spec("torch_npu", elsewhere)
    return spec is not None and spec.origin is not None


def has_older_release() -> bool:
    """Whether vllm-ascend is 0.9.2rc1 or 0.11.0, for which the fake has `fake/older`."""
    try:
        return importlib.metadata.version("vllm-ascend").startswith(("0.9.", "0.11."))
    except importlib.metadata.PackageNotFoundError:
        return False


def environment(
    chip: str | None = None, devices: int | None = None, **switches: int
) -> dict[str, str]:
    """Returns `os.environ`, plus the variables that put a subprocess on the fake NPU.

    The chip, devices and switches default to an active simulation's, or else to two A2 devices.
    """
    if has_real_torch_npu():
        raise SimulationError(
            "torch_npu is installed here, and the fake NPU never takes its place. "
            "Run the command as it is, or simulate in an environment without torch-npu."
        )
    if chip is not None:
        if chip not in CHIPS:
            raise SimulationError(f"the chip must be one of {CHIPS}, not {chip!r}")
        switches["chip"] = int(chip[1])
    if devices is not None:
        if not 1 <= devices <= MAX_DEVICES:
            raise SimulationError(f"there can be 1 to {MAX_DEVICES} devices, not {devices}")
        switches["devices"] = devices
    inherited = dict(item.partition("=")[::2] for item in _split(_SWITCHES, ","))
    settings = {"chip": 2, "devices": 2} | inherited | switches
    try:
        runtime = emulator.load()
    except emulator.EmulatorError as error:
        raise SimulationError(str(error)) from error
    if unknown := sorted(set(switches) - set(runtime.switch_names)):
        raise SimulationError(f"{unknown} are not among the switches: {runtime.switch_names}")
    return {
        _KERNEL_LIBRARY: str(runtime.kernel_library),
        **NO_USAGE_REPORTS,
        **os.environ,
        _SWITCHES: ",".join(f"{name}={int(value)}" for name, value in settings.items()),
        "PYTHONPATH": _prepend(_SITE, "PYTHONPATH"),
    }


def activate(chip: str | None = None, devices: int | None = None) -> None:
    """Puts this process and its subprocesses on the fake NPU, which loads along with torch."""
    os.environ.update(environment(chip, devices))
    emulator.load().reset()
    if not is_simulated():
        sys.path.insert(0, _SITE)
    if "torch" in sys.modules:
        importlib.import_module("torch_npu")


def _split(variable: str, separator: str) -> list[str]:
    return [item for item in os.environ.get(variable, "").split(separator) if item]


def _prepend(entry: str, variable: str) -> str:
    return os.pathsep.join(dict.fromkeys([entry, *_split(variable, os.pathsep)]))
