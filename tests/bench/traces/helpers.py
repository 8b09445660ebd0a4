from lmcache_ascend.bench.traces.trace import TRACE_BLOCK_TOKENS as BLOCK
from lmcache_ascend.bench.traces.trace import Line, Trace


def trace_of(*prompts, outputs=1):
    """Each prompt is a string, with a letter for each block. It ends in a partial block."""
    return Trace.of(Line(len(prompt) * BLOCK + 100, list(prompt), outputs) for prompt in prompts)
