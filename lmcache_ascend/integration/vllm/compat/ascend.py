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


def platform_release() -> str | None:
    """The installed version without its local part, such as 0.23.0.post1."""
    try:
        return importlib.metadata.version("vllm-ascend").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None
