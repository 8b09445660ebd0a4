"""What upstream does differently once any KV connector is named, or is given a certain role.

vllm-ascend assumes that an engine with a connector either only prefills or only decodes, and may
drop code or weights for the other phase. An engine that does both can then answer wrongly. The
table comes from reading each release's source. It leaves out the options that upstream itself
refuses while it reads the launch line.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from lmcache_ascend.core.labels import Role
from lmcache_ascend.integration.vllm.compat import config
from lmcache_ascend.integration.vllm.compat.ascend import since
from lmcache_ascend.integration.vllm.compat.releases import SchedulerLoop
from lmcache_ascend.integration.vllm.launch import conditions
from lmcache_ascend.integration.vllm.launch.line import Launch


class Harm(enum.Enum):
    """What an effect does to the engine. Each value goes into a message as its verb."""

    WRONG = "gives wrong answers or crashes"  # unless the engine only prefills, or only decodes
    REFUSED = "is refused by vllm-ascend"  # but only after the weights have loaded
    STALL = "can stall the engine"
    ANSWERS = "changes answers"
    SECURITY = "weakens security"
    SPEED = "costs speed or memory"
    NONE = "does no harm"


@dataclass(frozen=True)
class Effect:
    """A row of the table. Each harmful row also has one in docs/roles.md, in the same order."""

    name: str  # goes into keys if `changes_kv`, so a new name starts a cold cache
    harm: Harm
    releases: range  # of vllm-ascend's minor version
    roles: tuple[Role, ...]
    when: Callable[[Launch], object]
    what: str  # a sentence for the operator, without its full stop
    cure: str = ""  # other than a change of role
    changes_kv: bool = False

    def applies_to(self, launch: Launch) -> bool:
        is_possible = launch.release in self.releases and launch.role in self.roles
        return is_possible and bool(self.when(launch))


ANY_ROLE = tuple(Role)
_CONSUMERS = (Role.BOTH, Role.CONSUMER)
_NO_CONNECTOR = "Serve this model without --kv-transfer-config"

EFFECTS = (
    Effect(
        "C8",
        Harm.WRONG,
        since(22),
        ANY_ROLE,
        conditions.has_c8,
        "This checkpoint has an int8 (C8) KV cache, and with any KV connector vllm-ascend skips "
        "its attention in prefill or in decode",
        "Use a checkpoint without C8, such as plain W8A8, or remove --kv-transfer-config",
        changes_kv=True,
    ),
    Effect(
        "fa_quant",
        Harm.WRONG,
        since(18),
        _CONSUMERS,
        conditions.has_fa_quant,
        "A consumer gives this checkpoint an int8 MLA cache (fa_quant), which prefill cannot write",
    ),
    Effect(
        "enable_kv_nz",
        Harm.WRONG,
        since(18),
        _CONSUMERS,
        lambda launch: launch.option("enable_kv_nz") and conditions.is_plain_mla(launch),
        "With enable_kv_nz, prefill writes the cache in one order and decode reads it in another",
        "Remove enable_kv_nz from --additional-config",
    ),
    Effect(
        "MLAPO without prefill",
        Harm.WRONG,
        since(18),
        (Role.CONSUMER,),
        conditions.mlapo_cannot_prefill,
        "A kv_consumer runs W8A8 MLA through MLAPO, and then cannot prefill the end of a prompt",
        'Set "enable_mlapo": false in --additional-config (on 0.18, VLLM_ASCEND_ENABLE_MLAPO=0)',
    ),
    Effect(
        "sparse C8 without prefill",
        Harm.WRONG,
        range(23, 30),
        (Role.CONSUMER,),
        lambda launch: (
            launch.option("enable_sparse_sfa_c8")
            and "W8A8_DYNAMIC" in launch.schemes("q_a_proj.weight")
        ),
        "With enable_sparse_sfa_c8, a kv_consumer frees the weights that prefill needs",
    ),
    Effect(
        "DSA-CP without prefill",
        Harm.WRONG,
        range(18, 35),
        (Role.CONSUMER,),
        conditions.has_dsa_cp,
        "Under DSA context parallelism, a kv_consumer has no output projection for prefill",
    ),
    Effect(
        "pipeline tokens",
        Harm.WRONG,
        range(23, 35),
        (Role.PRODUCER, Role.BOTH),
        conditions.loses_pipeline_tokens,
        "With asynchronous scheduling, a producer does not send sampled tokens to the first "
        "pipeline stage",
        "Add --no-async-scheduling",
    ),
    Effect(
        "pipeline drafts",
        Harm.WRONG,
        range(30, 35),
        (Role.PRODUCER,),
        lambda launch: conditions.drafts_by(launch) and conditions.has_stages_on_v1_runner(launch),
        "With pipeline stages, a kv_producer runs drafts before the token that they follow",
    ),
    Effect(
        "unaligned state",
        Harm.WRONG,
        range(30, 35),
        _CONSUMERS,
        conditions.caches_states,
        "A consumer stops ending steps on block boundaries, so the device's prefix cache keeps "
        "recurrent state under the wrong position",
    ),
    Effect(
        "balance scheduling without state",
        Harm.WRONG,
        since(30),
        ANY_ROLE,
        lambda launch: (
            conditions.caches_states(launch) and conditions.runs(launch, SchedulerLoop.BALANCE)
        ),
        "With any KV connector, balance scheduling resumes from the device's prefix cache even "
        "where that lacks the recurrent state",
        "Remove enable_balance_scheduling from --additional-config",
    ),
    Effect(
        "RecomputeScheduler without state",
        Harm.WRONG,
        range(22, 30),
        ANY_ROLE,
        lambda launch: (
            conditions.caches_states(launch) and conditions.runs(launch, SchedulerLoop.RECOMPUTE)
        ),
        "RecomputeScheduler resumes from the device's prefix cache even where that lacks the "
        "recurrent state",
        "Remove recompute_scheduler_enable from --additional-config",
    ),
    Effect(
        "RecomputeScheduler drops a token",
        Harm.WRONG,
        range(18, 22),
        (Role.PRODUCER,),
        lambda launch: (
            launch.model_type.startswith(("qwen3_next", "qwen3_5"))
            and conditions.runs(launch, SchedulerLoop.RECOMPUTE)
        ),
        "On a producer, RecomputeScheduler drops the last token of this model's prompts",
        "Remove recompute_scheduler_enable from --additional-config",
    ),
    Effect(
        "DSpark lengths",
        Harm.WRONG,
        since(35),
        ANY_ROLE,
        lambda launch: (
            conditions.drafts_by(launch) == "dspark"
            and config.schedules_async(launch.vllm_config)
            and "FLASHMLA_MEGA_ATTN_DSV41"
            in str(config.attention_config(launch.vllm_config).backend)
        ),
        "With any KV connector, DeepSeek-V4.1 skips a count of rejected drafts that a batch of "
        "prefills and decodes needs",
        "Add --no-async-scheduling",
    ),
    Effect(
        "MXFP8",
        Harm.REFUSED,
        since(30),
        ANY_ROLE,
        lambda launch: (
            launch.cache_dtype == "mxfp8"
            and not launch.model.use_mla
            and not launch.model_type.startswith("qwen4")
            and "connectors" not in launch.vllm_config.kv_transfer_config.kv_connector_extra_config
        ),
        "A dense MXFP8 cache takes only Mooncake's connectors, or AscendStore with Memcache",
        "Choose another --kv-cache-dtype",
    ),
    Effect(
        "HY4 Flash",
        Harm.REFUSED,
        since(35),
        ANY_ROLE,
        lambda launch: any(name.startswith("HYV4Flash") for name in launch.model.architectures),
        "HY4 Flash takes no connector but MooncakeConnectorV2",
        _NO_CONNECTOR,
    ),
    Effect(
        "encoder-decoder",
        Harm.REFUSED,
        since(11),
        ANY_ROLE,
        lambda launch: launch.model.is_encoder_decoder,
        "An encoder-decoder model takes no KV connector",
        _NO_CONNECTOR,
    ),
    Effect(
        "no preemption",
        Harm.STALL,
        range(23, 30),
        (Role.PRODUCER,),
        lambda launch: True,
        "This release never preempts on a kv_producer, so requests that decode there wait for one "
        "another forever once the device's cache is full",
    ),
    Effect(
        "W8A8_MIX, static",
        Harm.ANSWERS,
        since(18),
        _CONSUMERS,
        conditions.has_w8a8_mix,
        "A consumer quantises the activations of this W8A8_MIX checkpoint statically, prefill too",
        changes_kv=True,
    ),
    Effect(
        "MLAPO",
        Harm.ANSWERS,
        since(18),
        (Role.CONSUMER,),
        conditions.has_mlapo,
        "A kv_consumer decodes W8A8 MLA through MLAPO, which is faster and rounds differently",
        changes_kv=True,
    ),
    Effect(
        "sparse prolog",
        Harm.ANSWERS,
        since(30),
        _CONSUMERS,
        conditions.has_float_sparse_prolog,
        "A consumer may write this sparse model's KV with a fused kernel that rounds differently",
        changes_kv=True,
    ),
    Effect(
        "QSA kernels",
        Harm.ANSWERS,
        since(35),
        (Role.PRODUCER, Role.CONSUMER),
        lambda launch: (
            launch.model_type.startswith("qwen4_exp")
            and launch.cache_dtype not in ("auto", "bfloat16", "float16")
        ),
        "A kv_producer or kv_consumer reads a quantised QSA cache with other kernels",
        changes_kv=True,
    ),
    Effect(
        "DSA-CP projection",
        Harm.ANSWERS,
        range(18, 30),
        (Role.PRODUCER,),
        conditions.has_dsa_cp,
        "Under DSA context parallelism, a kv_producer keeps a whole output projection on every "
        "rank, which takes memory and rounds differently",
        changes_kv=True,
    ),
    Effect(
        "RecomputeScheduler ends requests",
        Harm.ANSWERS,
        since(11),
        (Role.CONSUMER,),
        lambda launch: conditions.runs(launch, SchedulerLoop.RECOMPUTE),
        "RecomputeScheduler ends a preempted request early, for a proxy to send again",
        "Without such a proxy, remove recompute_scheduler_enable from --additional-config",
    ),
    Effect(
        "enable_mm_embeds",
        Harm.SECURITY,
        since(30),
        _CONSUMERS,
        conditions.accepts_client_embeddings,
        "vLLM sets enable_mm_embeds on a consumer, so any client may send embeddings, which it "
        "says is for trusted clients only",
    ),
    Effect(
        "MLA prolog",
        Harm.SPEED,
        since(35),
        ANY_ROLE,
        conditions.could_fuse_mla_prolog,
        "With a KV connector, MLA keeps its two caches apart and does not use the fused prolog, "
        "which also rounds differently",
    ),
    Effect(
        "EAGLE block",
        Harm.SPEED,
        range(30, 35),
        _CONSUMERS,
        lambda launch: conditions.drafts_like_eagle(launch) and conditions.mixes_layers(launch),
        "With drafts and several cache groups, a consumer takes a block less of each device hit",
    ),
    Effect(
        "Gemma4 pool",
        Harm.SPEED,
        since(35),
        ANY_ROLE,
        lambda launch: launch.model_type == "gemma4_text",
        "With a KV connector, Gemma4's cache groups do not share their memory, so fewer tokens fit",
    ),
    Effect(
        "QSA pages",
        Harm.SPEED,
        since(35),
        ANY_ROLE,
        lambda launch: (
            launch.model_type.startswith("qwen4_exp")
            and not config.has_explicit_block_size(launch.vllm_config)
        ),
        "With a KV connector, QSA's indexer uses small pages",
        "Give --block-size a multiple of 512",
    ),
    Effect(
        "GDN checkpoints",
        Harm.SPEED,
        since(35),
        ANY_ROLE,
        lambda launch: launch.option("gdn_internal_prefill_checkpoints"),
        "With a KV connector, gdn_internal_prefill_checkpoints is ignored",
    ),
    Effect(
        "skipped work",
        Harm.SPEED,
        since(35),
        ANY_ROLE,
        lambda launch: (
            launch.model_type.startswith("deepseek_v41")
            or str(conditions.drafts_by(launch)).startswith("dflash")
        ),
        "With a KV connector, DeepSeek-V4.1 may replay a tail, and DFlash2 wait for its lengths, "
        "where they otherwise need not",
    ),
    Effect(
        "merged groups",
        Harm.SPEED,
        range(11, 22),
        ANY_ROLE,
        lambda launch: (
            launch.vllm_config.scheduler_config.disable_hybrid_kv_cache_manager
            and conditions.mixes_layers(launch)
        ),
        "With a KV connector, window layers keep KV for the whole context",
        "From 0.18, add --no-disable-hybrid-kv-cache-manager",
    ),
    Effect(
        "prefill warm-up",
        Harm.SPEED,
        range(11, 18),
        (Role.PRODUCER,),
        lambda launch: (
            conditions.has_torchair(launch)
            or launch.vllm_config.parallel_config.data_parallel_size > 1
        ),
        "A kv_producer warms up and idles with prefills, so torchair compiles during the first "
        "request, and an idle data-parallel rank keeps the others out of their graphs",
    ),
    Effect(
        "one torchair size",
        Harm.SPEED,
        range(11, 18),
        _CONSUMERS,
        lambda launch: (
            conditions.has_torchair(launch) and conditions.drafts_by(launch) == "deepseek_mtp"
        ),
        "With MTP, a consumer compiles only torchair's largest batch size",
    ),
    # The rows below do no harm, and exist only to change keys. With its usual launch line, this
    # package's first release stored other or wrong bytes for such engines, under keys that name no
    # effect. Those objects cannot be told from right ones, so no such engine may use their keys.
    Effect(
        "W8A8_MIX, dynamic",
        Harm.NONE,
        since(18),
        (Role.PRODUCER,),
        conditions.has_w8a8_mix,
        "A kv_producer quantises activations dynamically, as an engine with no connector does",
        changes_kv=True,
    ),
    Effect(
        "aligned state",
        Harm.NONE,
        range(30, 35),
        (Role.PRODUCER,),
        conditions.caches_states,
        "A kv_producer keeps recurrent state under its right position",
        changes_kv=True,
    ),
    Effect(
        "pipeline in step",
        Harm.NONE,
        range(23, 30),
        ANY_ROLE,
        conditions.has_stages_on_v1_runner,
        "Without asynchronous scheduling, every pipeline stage decodes the sampled tokens",
        changes_kv=True,
    ),
)
