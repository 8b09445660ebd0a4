"""What a report says of the machine beyond the doctor's checks. Nothing here is judged."""

import glob
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from lmcache_ascend.cli.doctor.findings import Finding, info
from lmcache_ascend.cli.doctor.options import Options

_COMMAND_SECONDS = 60
_COMMANDS = {
    "npu-smi": "npu-smi info",
    "topology": "npu-smi info -t topo",
    "processor": "lscpu",
    "compiler": "g++ --version",
    "shared memory": "df -h /dev/shm",
}
_NOISE = re.compile(r"Vulnerability|Flags|Copyright|This is free|warranty|$")
# For each finding, patterns of files and which of their lines to show.
_FILES = {
    "Ascend's versions": ("/usr/local/Ascend/*/version.info", r"(?i).*version"),
    "memory": ("/proc/meminfo", r"Mem|Swap|Mlocked|.*Huge"),
    "huge pages": ("/sys/kernel/mm/transparent_hugepage/*enabled", ""),
    "NUMA": ("/sys/devices/system/node/node*/meminfo", r".*(MemTotal|MemFree|HugePages_Free)"),
    "this process": ("/proc/self/status", r"CapEff|(Cpus|Mems)_allowed_list"),
    "limits": ("/proc/self/limits", r"Limit|Max (locked|open|address|processes)"),
    "cgroup": ("/sys/fs/cgroup/*.max /sys/fs/cgroup/memory/memory.limit_in_bytes", ""),
}
_VARIABLES = ("ASCEND_", "ACL_", "ATB_", "HCCL_", "OMP_", "PYTORCH_", "VLLM_", "LD_PRELOAD")
_SWITCH = re.compile(r"\d{1,4}(,\d{1,2})*|true|false", re.I)


def check(options: Options) -> Iterator[Finding]:
    for name, command in _COMMANDS.items():
        yield info(
            name, _output_of(command.split(), min(options.timeout_seconds, _COMMAND_SECONDS))
        )
    yield info("device files", " ".join(sorted(glob.glob("/dev/davinci*"))) or "none")
    for name, (patterns, wanted) in _FILES.items():
        paths = [path for pattern in patterns.split() for path in sorted(glob.glob(pattern))]
        yield info(name, "\n".join(_lines(paths, wanted)) or f"no {patterns}")
    # A variable of any name may hold a secret, so only numbers and switches are shown.
    variables = [
        f"{name}={value}" if _SWITCH.fullmatch(value) else f"{name} is set"
        for name, value in sorted(os.environ.items())
        if name.startswith(_VARIABLES)
    ]
    yield info("environment", "\n".join(variables) or "none set")
    packages = sorted({f"{each.name}=={each.version}" for each in metadata.distributions()})
    rows = (" ".join(packages[start : start + 4]) for start in range(0, len(packages), 4))
    yield info("all packages", "\n".join(rows))


def _output_of(command: list[str], seconds: float) -> str:
    if not shutil.which(command[0]):
        return f"{command[0]} is not on the PATH"
    # Not `subprocess.run`, which waits for ever for a process that is stuck in the driver.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        except OSError as error:
            return f"{command[0]} does not start: {error.strerror}"
        try:
            ending = f"It ended with status {process.returncode}." if process.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            ending = f"It did not finish in {seconds:g} seconds."
        finally:
            process.kill()
        output.seek(0)
        lines = [*output.read().splitlines(), ending]
    return "\n".join(line for line in lines if not _NOISE.match(line))


def _lines(paths: list[str], wanted: str) -> Iterator[str]:
    for path in paths:
        with suppress(OSError):
            lines = Path(path).read_text(errors="replace").splitlines()
            yield path
            yield from (f"  {line.rstrip()}" for line in lines if re.match(wanted, line))
