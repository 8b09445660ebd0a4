"""Builds the kernel library with CANN: `python -m lmcache_ascend.npu.build`.

The installer loads this file by its path, so it imports only the standard library.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCHER = "liblmcache_ascend_launcher.so"
KERNEL = "liblmcache_ascend_kernel.so"
FAILURE_NOTE = "failure.txt"
LIBRARY_DIR = Path(__file__).resolve().parent / "lib"

# A2 and A3 have the same vector core, and CANN's loader takes a library built for either.
_A2, _A3 = "ascend910b1", "ascend910_9391"
_DEFAULT_CANN = "/usr/local/Ascend/ascend-toolkit/latest"
_TIMEOUT_SECONDS = 900

_PRINT_SOC = """
import ctypes, sys
name = ctypes.CDLL(sys.argv[1]).aclrtGetSocName
name.restype = ctypes.c_char_p
print(name().decode())
"""


class BuildError(Exception):
    """The kernel was not built. The message says why."""


def source_dir() -> Path:
    """The kernel's sources: inside an installed package, or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    packaged = package / "kernels"
    return packaged if (packaged / "launcher.cpp").exists() else package.parent / "kernels"


def find_cann() -> Path | None:
    root = Path(os.environ.get("ASCEND_HOME_PATH") or _DEFAULT_CANN)
    return root if root.is_dir() else None


def build_kernel(output: Path | None = None, soc_version: str | None = None) -> Path:
    """Builds into `output` and returns the library. A failure leaves its reason there too."""
    output = output or LIBRARY_DIR
    try:
        output.mkdir(parents=True, exist_ok=True)
        try:
            _build(output, soc_version)
        except BuildError as error:
            (output / FAILURE_NOTE).write_text(f"{error}\n")
            raise
        (output / FAILURE_NOTE).unlink(missing_ok=True)
    except OSError as error:
        raise BuildError(f"cannot build into {output}: {error}") from error
    return output / LAUNCHER


def _build(output: Path, soc_version: str | None) -> None:
    cann = find_cann()
    if cann is None:
        raise BuildError("CANN was not found: source its set_env.sh, which sets ASCEND_HOME_PATH")
    soc = _family((soc_version or os.environ.get("SOC_VERSION") or _detect_soc(cann)).lower())
    # Without a driver, the linker needs CANN's stubs of the driver's libraries.
    stubs = cann / f"{platform.machine()}-linux" / "devlib"
    search = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(stubs)]))
    environ = {**os.environ, "ASCEND_HOME_PATH": str(cann), "LD_LIBRARY_PATH": search}

    with tempfile.TemporaryDirectory(prefix="lmcache-ascend-") as scratch:
        # CANN's rules break on spaces, which the path of the package may have.
        sources = shutil.copytree(source_dir(), Path(scratch, "kernels"))
        build = Path(scratch, "build")
        options = ["-G", "Unix Makefiles", "-DCMAKE_BUILD_TYPE=Release", f"-DSOC_VERSION={soc}"]
        _cmake(["-S", str(sources), "-B", str(build), *options], environ)
        _cmake(["--build", str(build)], environ)
        for name in (KERNEL, LAUNCHER):
            if not (build / "lib" / name).exists():
                raise BuildError(f"the build did not produce {name}")
            # Renamed into place: writing over a library would crash an engine that has it loaded.
            shutil.copy(build / "lib" / name, output / f"{name}.new")
            os.replace(output / f"{name}.new", output / name)


def _family(soc: str) -> str:
    """The name to build for. CANN's rules do not know every chip, such as 9.1's ascend910_9363."""
    if soc.startswith("ascend910_93"):
        return _A3
    if soc.startswith("ascend910b") and soc != "ascend910b":  # that one is the older 910
        return _A2
    if soc.startswith(("ascend950", "ascend910_95")):
        raise BuildError(f"{soc} is an A5, for which there is no kernel yet: torch copies instead")
    raise BuildError(f"{soc} is neither an A2 nor an A3: set SOC_VERSION to {_A2} or {_A3}")


def _detect_soc(cann: Path) -> str:
    """Asks the runtime, in a process of its own: without a driver it may crash."""
    command = [sys.executable, "-c", _PRINT_SOC, str(cann / "lib64" / "libascendcl.so")]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except subprocess.TimeoutExpired:
        answer = ""
    names = [line for line in answer.split() if line.lower().startswith("ascend")]
    return names[-1] if names else _A2


def _cmake(arguments: list[str], environ: dict[str, str]) -> None:
    try:
        result = subprocess.run(
            ["cmake", *arguments],
            env=environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise BuildError("cmake was not found: install CMake 3.16 or later") from None
    except subprocess.TimeoutExpired:
        raise BuildError(f"cmake did not finish in {_TIMEOUT_SECONDS} seconds") from None
    if result.returncode != 0:
        raise BuildError("cmake failed:\n" + "\n".join(result.stdout.splitlines()[-30:]))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m lmcache_ascend.npu.build", description="Build the copy kernel with CANN."
    )
    parser.add_argument("--soc-version", help="default: $SOC_VERSION, else this machine's chip")
    parser.add_argument("--output", type=Path, help=f"default: {LIBRARY_DIR}")
    options = parser.parse_args(arguments)
    try:
        print(build_kernel(options.output, options.soc_version))
    except BuildError as error:
        print(f"The kernel was not built: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
