"""The launch lines on which vllm-ascend cannot prefill the tokens that follow a hit.

With no connector, an engine meets the same fault after a hit in the device's prefix cache.
"""

from collections.abc import Callable
from dataclasses import dataclass

from lmcache_ascend.integration.vllm.compat import ascend
from lmcache_ascend.integration.vllm.compat.releases import SchedulerLoop
from lmcache_ascend.integration.vllm.launch.conditions import has_torchair, is_plain_mla, runs
from lmcache_ascend.integration.vllm.launch.line import Launch


@dataclass(frozen=True)
class Fault:
    """A row of the table. Each also has one in docs/releases.md."""

    name: str
    releases: range  # of vllm-ascend's minor version
    when: Callable[[Launch], object]
    what: str  # the end of a sentence that starts with "after a hit,"
    cure: str


def _is_unchunked_mla(launch: Launch) -> bool:
    return is_plain_mla(launch) and not launch.vllm_config.scheduler_config.enable_chunked_prefill


def _is_dense_torchair(launch: Launch) -> bool:
    return has_torchair(launch) and not launch.model.use_mla


_IGNORES_PREFIX = "MLA without chunked prefill ignores the cached tokens and answers wrongly"
_ENDS_TORCHAIR = "torchair mode stops the engine, for a model without MLA"

FAULTS = (
    Fault(
        "MLA under AscendScheduler",
        ascend.MLA_PREFIX_NEEDS_CHUNKED_ASCEND_SCHEDULER,
        _is_unchunked_mla,
        _IGNORES_PREFIX,
        'Add "enable_chunked_prefill": true to "ascend_scheduler_config" in --additional-config',
    ),
    Fault(
        "MLA without chunked prefill",
        ascend.MLA_PREFIX_NEEDS_CHUNKING,
        _is_unchunked_mla,
        _IGNORES_PREFIX,
        "Add --enable-chunked-prefill",
    ),
    Fault(
        "torchair's NZ cache",
        ascend.HAS_TORCHAIR,
        lambda launch: (
            has_torchair(launch)
            and is_plain_mla(launch)
            and launch.option("torchair_graph_config").get("enable_kv_nz")
        ),
        "prefill cannot read an NZ cache, so it answers wrongly or stops the engine",
        'Remove enable_kv_nz from "torchair_graph_config" in --additional-config',
    ),
    Fault(
        "torchair without MLA",
        ascend.TORCHAIR_READS_NO_PREFIX,
        _is_dense_torchair,
        _ENDS_TORCHAIR,
        'Remove "torchair_graph_config" from --additional-config',
    ),
    Fault(
        "torchair without MLA or AscendScheduler",
        ascend.TORCHAIR_PREFIX_NEEDS_ASCEND_SCHEDULER,
        lambda launch: _is_dense_torchair(launch) and not runs(launch, SchedulerLoop.ASCEND),
        _ENDS_TORCHAIR,
        'Set "ascend_scheduler_config" to {"enabled": true} in --additional-config',
    ),
    Fault(
        "int8 cache",
        ascend.INT8_CACHE_READS_NO_PREFIX,
        lambda launch: launch.option("kv_cache_dtype") == "int8" and not launch.model.use_mla,
        "attention over an int8 cache stops the engine",
        "Remove kv_cache_dtype from --additional-config",
    ),
)


def fault_after_hit(launch: Launch) -> Fault | None:
    return next((f for f in FAULTS if launch.release in f.releases and f.when(launch)), None)


def stops_on_mixed_batch(launch: Launch) -> bool:
    """Whether the scheduler makes the batches that the engine cannot run."""
    return cannot_mix_phases(launch) and not runs(launch, SchedulerLoop.ASCEND)


def cannot_mix_phases(launch: Launch) -> bool:
    """Whether the engine stops on a batch that has both a prefill and a step of one token."""
    return launch.release in ascend.TORCHAIR_RUNS_ONE_PHASE and has_torchair(launch)
