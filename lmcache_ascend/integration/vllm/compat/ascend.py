"""What differs between releases of vllm-ascend itself. Importing this does not import vLLM."""

import importlib.metadata


def since(minor: int) -> range:
    """The minor versions from this one on, future ones included."""
    return range(minor, 1000)


# The minor versions in which vllm-ascend decides so. `launch/conditions.py` follows its decisions.
FA_QUANT_NEEDS_CACHE_DTYPE = since(30)  # before, the checkpoint alone switches fa_quant on
MLAPO_HAS_VARIABLE = range(30)  # VLLM_ASCEND_ENABLE_MLAPO
MLAPO_HAS_OPTION = since(22)  # `enable_mlapo`, which overrides the variable
MLAPO_TAKES_DYNAMIC_W8A8 = since(30)
MLAPO_CAN_PREFILL = since(22)  # if the engine has kept the weights for it
MLAPO_KEEPS_WEIGHTS_ON_REQUEST = since(30)  # for `mlapo_keep_prefill_weights`, and under DCP
DSA_CP_HAS_OPTION = since(22)  # `enable_dsa_cp`; before, FlashComm1 implies it
KV_BOTH_SENDS_PIPELINE_TOKENS = since(30)
LANGUAGE_MODEL_ONLY_STOPS_EMBEDS = since(35)

# The same, for how attention reads a cached prefix. `launch/prefills.py` follows these.
HAS_TORCHAIR = range(18)
TORCHAIR_READS_NO_PREFIX = range(11)  # for MLA, `ascend_0_9_2.Worker` supplies that
TORCHAIR_PREFIX_NEEDS_ASCEND_SCHEDULER = range(11, 18)  # without MLA
TORCHAIR_RUNS_ONE_PHASE = range(11)  # a batch is all prefills or all decodes
# MLA is told of a prefix only with chunked prefill. On 0.11, AscendScheduler turns that off.
MLA_PREFIX_NEEDS_CHUNKED_ASCEND_SCHEDULER = range(11, 18)
MLA_PREFIX_NEEDS_CHUNKING = since(18)
INT8_CACHE_READS_NO_PREFIX = range(18)


def platform_release() -> str | None:
    """The installed version without its local part, such as 0.23.0.post1."""
    try:
        return importlib.metadata.version("vllm-ascend").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None
