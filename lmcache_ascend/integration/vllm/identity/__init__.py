"""Everything but token ids that decides a chunk's bytes, and so goes into its key.

`model.py` covers what is the same for a whole engine, and `request.py` what each request adds.
docs/keys.md lists both for operators.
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
