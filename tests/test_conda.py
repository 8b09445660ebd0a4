"""The package on conda-forge's Python, whose standard library lacks some of Linux's calls."""

import ast
import os
import site
import subprocess
from pathlib import Path

import pytest

from lmcache_ascend.testing.remotes import find_conda_python

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SYSTEM_MODULES = {"errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"}

PRINT_MISSING = """
import importlib, sys

for name in sys.argv[1:]:
    module, attribute = name.split(".")
    if not hasattr(importlib.import_module(module), attribute):
        print(name)
"""

ENGINE = """
import os, sys
from lmcache_ascend.config import Settings
from lmcache_ascend.client import admin
from tests.store.peers import connect, dense, prompt

settings = Settings(
    store_dir=sys.argv[1], max_local_cpu_size=0.125, local_disk=sys.argv[2], max_local_disk_size=1.0
)
rank = connect(settings).attach(dense(size=1 << 20))  # large enough for direct I/O
assert os.path.samefile(f"/proc/{admin.read_status(settings, 60).pid}/exe", sys.executable)
if sys.argv[3] == "save":
    rank.save(prompt("a", 2))
print(*rank.load(prompt("a", 2)).tiers)
"""

WORKER = """
import torch
from lmcache_ascend.npu import probe
from lmcache_ascend.store.process.pool import SharedPool
pool = SharedPool(1 << 20)

torch.empty(1 << 27, dtype=torch.uint8, device="npu")  # the fake maps large buffers from a memfd
print({trial.problem for trial in probe.survey(torch.device("npu", 0), pool.fd, 1 << 20)})
"""


def run_on_conda(program, *arguments):
    """Runs the program with this environment's packages, and returns what it prints."""
    path = [str(ROOT), os.environ.get("PYTHONPATH", ""), *site.getsitepackages()]
    result = subprocess.run(
        [find_conda_python(), "-c", program, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def system_names(source):
    for node in ast.walk(ast.parse(source.read_text())):
        match node:
            case ast.Attribute(ast.Name(module), name) if module in SYSTEM_MODULES:
                yield f"{module}.{name}"
            case ast.ImportFrom(module, aliases) if module in SYSTEM_MODULES:
                yield from (f"{module}.{alias.name}" for alias in aliases)


def drop_from_the_page_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_every_name_that_we_take_from_a_system_module_is_there():
    sources = [*ROOT.glob("lmcache_ascend/**/*.py"), *ROOT.glob("tests/**/*.py")]
    names = {name for source in sources for name in system_names(source)}
    assert "os.eventfd" in names
    assert run_on_conda(PRINT_MISSING, "os.memfd_create") == "os.memfd_create"
    assert run_on_conda(PRINT_MISSING, *sorted(names)).split() == []


def test_the_store_starts_saves_and_hits_from_memory_and_a_cold_disk(private_store, tmp_path):
    arguments = private_store.directory, tmp_path
    assert run_on_conda(ENGINE, *arguments, "save") == "memory memory"
    private_store.close()  # waits for the store to finish its writes and leave
    files = list(tmp_path.rglob("*.kv"))
    assert files
    for path in files:
        drop_from_the_page_cache(path)
    assert run_on_conda(ENGINE, *arguments, "load") == "disk disk"


@pytest.mark.fake_npu
def test_a_worker_copies_by_every_route():
    assert run_on_conda(WORKER) == "{None}"
