"""What a process must settle before it imports LMCache."""

import os

from lmcache_ascend.install import lmcache_problem


def prepare_for_lmcache() -> None:
    """Raises ImportError, with the command that cures it, if LMCache is missing or wrong."""
    if problem := lmcache_problem():
        raise ImportError(problem)
    os.environ.update(
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",  # the store needs no NPU, and must not hold one
        OMP_NUM_THREADS="1",
        LMCACHE_TRACK_USAGE="false",
        DO_NOT_TRACK="1",
        LMCACHE_LOG_LEVEL="CRITICAL",  # it logs each failed key
    )
