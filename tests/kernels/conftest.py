import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from lmcache_ascend.testing.emulator import cache_dir

TORCH_NPU = "torch-npu==2.13.0"
# It is only read, so every machine takes the same file.
WHEEL = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_x86_64"]


@pytest.fixture(scope="session")
def real_torch_npu():
    """The headers, Python sources and main library of the real package, downloaded once."""
    folder = cache_dir() / TORCH_NPU.replace("==", "-")
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = ["pip", "download", "--no-deps", *WHEEL, "--dest", scratch, TORCH_NPU]
            subprocess.run([sys.executable, "-m", *download], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wanted = (".py", ".h", "/libtorch_npu.so")
                wheel.extractall(scratch, [n for n in wheel.namelist() if n.endswith(wanted)])
            Path(scratch, "torch_npu").rename(folder)
    return folder
