"""What pyproject.toml cannot say: ship two folders inside the package, and build the kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
SHIPPED_FOLDERS = ("kernels", "requirements")
HAS_CANN = bool(os.environ.get("ASCEND_HOME_PATH")) or Path("/usr/local/Ascend").is_dir()


class BuildWithKernel(build_py):
    def run(self) -> None:
        if getattr(self, "editable_mode", False):
            package = ROOT / "lmcache_ascend"
        else:
            package = Path(self.build_lib).resolve() / "lmcache_ascend"
            shutil.rmtree(package, ignore_errors=True)  # an earlier build's files would be shipped
            super().run()
            for folder in SHIPPED_FOLDERS:
                shutil.copytree(ROOT / folder, package / folder)
        if HAS_CANN:
            build_kernel(package / "npu" / "lib")


class MaybeCompiled(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_CANN  # a wheel that holds the kernel is tagged with its platform


def build_kernel(output: Path) -> None:
    """A failure leaves its reason in `output`, for the log and the doctor, and is not fatal."""
    # pip's build isolation hides the environment's packages, which CMake and CANN's scripts use.
    environment = dict(os.environ)
    environment.pop("PYTHONNOUSERSITE", None)
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(p for p in paths if "pip-build-env-" not in p)
    command = [sys.executable, "-B", "-m", "lmcache_ascend.npu.build", "--output", str(output)]
    if subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode != 0:
        print("The kernel was not built, so torch operators will copy instead.", file=sys.stderr)


setup(cmdclass={"build_py": BuildWithKernel}, distclass=MaybeCompiled)
