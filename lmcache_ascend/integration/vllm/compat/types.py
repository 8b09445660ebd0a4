"""The members of vLLM's objects that the integration uses and that every supported release has.

vLLM's own classes move between releases and are too large to type-check against, so these
protocols stand for them. A member that only some releases have is read through `fields.py`.
"""

from collections.abc import Sequence
from typing import Any, Protocol


class LoRARequest(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def adapter_id(self) -> int: ...


class SamplingParams(Protocol):
    prompt_logprobs: int | None
    extra_args: dict[str, Any] | None


class Request(Protocol):
    """A request as the scheduler holds it."""

    request_id: str
    status: object  # a `RequestStatus`
    priority: int
    num_prompt_tokens: int
    num_computed_tokens: int
    all_token_ids: Sequence[int]  # a read-only view of `_all_token_ids`
    _all_token_ids: list[int]  # the prompt and the output so far; vLLM appends to it in place
    cache_salt: str | None
    lora_request: LoRARequest | None
    sampling_params: SamplingParams | None  # None for a pooling request
    pooling_params: object
    kv_transfer_params: object  # the client's own JSON, so not always a dict

    @property
    def num_tokens(self) -> int: ...

    @property
    def has_encoder_inputs(self) -> bool: ...

    def is_finished(self) -> bool: ...


class KVCacheBlocks(Protocol):
    """The blocks that the scheduler has allocated to a request."""

    def get_block_ids(self) -> tuple[list[int], ...]: ...


class KVCacheBlock(Protocol):
    block_id: int
    block_hash: object  # None unless the block is in the prefix cache
    next_free_block: "KVCacheBlock | None"


class FreeBlockQueue(Protocol):
    fake_free_list_head: KVCacheBlock


class BlockPool(Protocol):
    """The scheduler's blocks. A connector is given it from 0.22."""

    blocks: list[KVCacheBlock]  # by id
    free_block_queue: FreeBlockQueue  # in the order in which vLLM will take them


class KVCacheSpec(Protocol):
    """The format of one layer's cache. Its other members depend on the kind of layer."""

    block_size: int


class KVCacheGroup(Protocol):
    """Layers that share one block table."""

    layer_names: list[str]


class KVCacheConfig(Protocol):
    num_blocks: int
    kv_cache_groups: list[KVCacheGroup]


class ModelConfig(Protocol):
    model: str
    served_model_name: str | list[str] | None
    revision: str | None
    architectures: list[str]
    dtype: object
    quantization: str | None
    max_model_len: int
    enable_sleep_mode: bool
    is_attention_free: bool
    is_encoder_decoder: bool
    is_hybrid: bool
    use_mla: bool
    multimodal_config: object
    # Hugging Face's configurations, whose members differ from model to model.
    hf_config: Any
    hf_text_config: Any

    def get_head_size(self) -> int: ...

    def get_total_num_kv_heads(self) -> int: ...


class CacheConfig(Protocol):
    num_gpu_blocks: int | None
    block_size: int
    cache_dtype: str
    enable_prefix_caching: bool


class ParallelConfig(Protocol):
    rank: int
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    data_parallel_size_local: int
    data_parallel_rank: int
    distributed_executor_backend: str | type | None
    worker_cls: str | type


class SchedulerConfig(Protocol):
    scheduler_cls: str | type | None
    max_num_batched_tokens: int
    enable_chunked_prefill: bool
    disable_hybrid_kv_cache_manager: bool | None


class SpeculativeConfig(Protocol):
    method: str | None
    draft_model_config: ModelConfig | None

    def use_eagle(self) -> bool: ...


class LoadConfig(Protocol):
    load_format: object  # a string, or an enum in 0.9.2
    download_dir: str | None


class KVTransferConfig(Protocol):
    engine_id: str
    kv_role: str
    kv_connector_extra_config: dict[str, Any]
    is_kv_producer: bool
    is_kv_consumer: bool


class KVEventsConfig(Protocol):
    enable_kv_cache_events: bool


class VllmConfig(Protocol):
    """The configuration of an engine that has a KV connector."""

    instance_id: str
    model_config: ModelConfig
    cache_config: CacheConfig
    parallel_config: ParallelConfig
    scheduler_config: SchedulerConfig
    speculative_config: SpeculativeConfig | None
    load_config: LoadConfig
    kv_transfer_config: KVTransferConfig
    kv_events_config: KVEventsConfig | None
    lora_config: object
    quant_config: object
    additional_config: dict[str, Any] | None  # --additional-config: vllm-ascend's options
