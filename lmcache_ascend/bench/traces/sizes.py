"""The sizes of the pool and of the device's cache, as a user gives them and in blocks."""

import enum
import re
from fractions import Fraction
from typing import NamedTuple

from lmcache_ascend.bench.traces.trace import TRACE_BLOCK_TOKENS, Trace

_MIN_BLOCKS = 2  # a whole block and a partial one


class Sizes(NamedTuple):
    """In blocks of the trace."""

    pool: int  # of the host, for all engines together
    device: int  # of each engine
    disk: int = 0  # below the pool. Only our sweep models one

    @property
    def max_prompt_blocks(self) -> int:
        """A prompt must fit the device, its partial last block included."""
        return self.device - 1


class Unit(enum.Enum):
    TOKENS = r"(\d+(?:\.\d+)?)([km]?)"
    PERCENT = r"(\d+(?:\.\d+)?)()%"  # of the trace's unique tokens
    POOLS = r"pool(?:/([1-9]\d*))?()"


class Size(NamedTuple):
    text: str
    amount: Fraction
    unit: Unit

    @classmethod
    def parse(cls, text: str) -> "Size":
        """Takes 5%, 400000, 400k, 1.5M, pool or pool/3. Raises ValueError at anything else."""
        for unit in Unit:
            if found := re.fullmatch(unit.value, text.lower()):
                amount = Fraction(found[1] or 1) * {"": 1, "k": 10**3, "m": 10**6}[found[2]]
                return cls(text, 1 / amount if unit is Unit.POOLS else amount, unit)
        raise ValueError(f"{text!r} is not a size. Give a share such as 5%, or tokens such as 400k")

    def blocks(self, trace: Trace, pool_blocks: int = 0) -> int:
        if self.unit is Unit.TOKENS:
            blocks = self.amount / TRACE_BLOCK_TOKENS
        elif self.unit is Unit.PERCENT:
            blocks = self.amount * trace.unique_blocks / 100
        else:
            blocks = self.amount * pool_blocks
        return max(_MIN_BLOCKS, int(blocks))


def sizes_for(trace: Trace, pool: Size, device: Size, disk: Size | None = None) -> Sizes:
    pool_blocks = pool.blocks(trace)
    disk_blocks = disk.blocks(trace, pool_blocks) if disk else 0
    return Sizes(pool_blocks, device.blocks(trace, pool_blocks), disk_blocks)
