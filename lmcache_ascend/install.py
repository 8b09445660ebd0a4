"""Whether LMCache is installed as the host store needs it. Imports none of it."""

import shlex
import sys
from importlib import metadata

LMCACHE_VERSION = "0.5.7.post1"
# Its declared dependencies include CUDA packages, and versions that vLLM cannot run with.
LMCACHE_PIP_ARGUMENTS = ("--no-deps", f"lmcache=={LMCACHE_VERSION}")


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def pip_command(*arguments: str) -> str:
    """A command that installs into this interpreter, whichever `pip` is first on the PATH."""
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def lmcache_problem() -> str | None:
    """What is wrong and the command that cures it, in one line; None if all is well."""
    found = installed_version("lmcache")
    if found is not None and found.partition("+")[0] == LMCACHE_VERSION:
        return None
    state = "is not installed" if found is None else f"{found} is installed"
    return (
        f"lmcache {state}, and lmcache-ascend needs {LMCACHE_VERSION}. "
        f"Run: {pip_command(*LMCACHE_PIP_ARGUMENTS)}"
    )
