"""Everything but token ids that decides a chunk's bytes: the model, and a request's other inputs.

vLLM's releases name these things differently, so the code goes by which attributes exist.
"""

from lmcache_ascend.integration.vllm.identity.model import model_identity
from lmcache_ascend.integration.vllm.identity.request import (
    RequestInputs,
    comes_from_prefill,
    needs_real_prefill,
    skips_save,
)

__all__ = [
    "RequestInputs",
    "comes_from_prefill",
    "model_identity",
    "needs_real_prefill",
    "skips_save",
]
