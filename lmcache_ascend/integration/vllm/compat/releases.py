"""The table of releases, and what it lets the connector do in a given engine.

To support a new release, add a row to `RELEASES`; docs/releases.md has all the steps. vLLM is
imported only when a function needs it, so modules that merely import this one load quickly.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.core.labels import Role, StrEnum
from lmcache_ascend.integration.vllm.compat.types import VllmConfig

WORKER_0_9_2 = "lmcache_ascend.integration.vllm.ascend_0_9_2.Worker"
SCHEDULER_0_9_2 = "lmcache_ascend.integration.vllm.ascend_0_9_2.AscendScheduler"


class LoadMode(StrEnum):
    """How a hit reaches the device."""

    ASYNC = "async"  # in the background, while the request is WAITING_FOR_REMOTE_KVS
    SYNC = "sync"  # inside the step that first runs the request
    NONE = "none"  # this engine cannot take a hit


class FailureChannel(StrEnum):
    """How a worker tells vLLM's scheduler that a load has failed."""

    REQUEST_IDS = "request_ids"  # `failed_recving`, from `get_transfer_results`
    BLOCK_IDS = "block_ids"  # `get_block_ids_with_load_errors`
    NONE = "none"


class HandshakeSupport(StrEnum):
    """Whether a worker's `get_handshake_metadata` reaches the scheduler's connector."""

    NONE = "none"
    SHARED = "shared"  # MultiConnector gives every child the first answer of any child
    OWN = "own"  # each child of MultiConnector gets its own


class SchedulerLoop(StrEnum):
    """Whose `schedule` method runs: vLLM's, or one of vllm-ascend's copies of it."""

    STOCK = "stock"
    ASCEND = "ascend"
    BALANCE = "balance"
    DYNAMIC_BATCH = "dynamic_batch"
    PROFILING_CHUNK = "profiling_chunk"
    RECOMPUTE = "recompute"


@dataclass(frozen=True)
class Capabilities:
    """What the connector may do in this engine."""

    release: str  # both installed versions, for the log
    tested: bool
    defers_lookup: bool  # get_num_new_matched_tokens may return None
    load: LoadMode  # the best safe mode for this release, scheduler and these groups
    no_load_reason: str | None  # for LoadMode.NONE: the cause, and what to add to the launch line
    failure_channel: FailureChannel
    draft_kv_lags: bool  # wait_for_save precedes the drafter, so save a step later
    hit_must_leave_image: bool  # end a hit before the last image ends, or the queue blocks
    spans_hosts: bool  # handshake and worker metadata exist; see also `sends_handshake`
    calls_worker_hooks: bool = True  # if not, caches are never registered and nothing is saved


@dataclass(frozen=True)
class Release:
    """A row of the table: a vLLM version, and the vllm-ascend that is built for it."""

    version: str
    marker: str  # a connector hook that this release has and the row above lacks
    calls_worker_hooks: bool = True
    shares_engine_id: bool = True  # if not, `engine_id` may differ between the engine's processes
    defers_lookup: bool = False
    loads_async: bool = False
    # Loops that mishandle WAITING_FOR_REMOTE_KVS: always, or when there are several cache groups.
    sync_only: tuple[SchedulerLoop, ...] = ()
    sync_only_with_groups: tuple[SchedulerLoop, ...] = ()
    resumes_state: bool = False  # takes an external hit for a model with recurrent state
    starves_state_loads: tuple[SchedulerLoop, ...] = ()  # loops that never start such a load
    balances_producers: bool = False  # a kv_producer always runs balance scheduling's loop
    failure_channel: FailureChannel = FailureChannel.NONE
    saves_after_drafter: bool = False  # wait_for_save follows the draft model's forward pass
    orders_pipeline_drafts: bool = False  # see `misplaces_drafts`
    usual_role: Role = Role.BOTH  # the role with the fewest effects on an engine that stands alone
    orders_state_copies: bool = False  # see `state_lags_last_step`
    has_ray_graph: bool = True  # a Ray executor that returns the last pipeline stage's output alone
    handshake: HandshakeSupport = HandshakeSupport.NONE


def _since_0_18(version: str, marker: str, **fields: Any) -> Release:
    return Release(
        version, marker, defers_lookup=True, loads_async=True, saves_after_drafter=True, **fields
    )


RELEASES = (
    # Loads are synchronous, because vLLM reads only one rank's finished loads.
    Release(
        "0.9.2",
        "get_finished",
        calls_worker_hooks=False,
        shares_engine_id=False,  # MultiConnector draws new ids in every process
        orders_pipeline_drafts=True,
    ),
    # Loads are synchronous, because an abort would free blocks that are still being loaded.
    Release("0.11.0", "build_kv_connector_stats", defers_lookup=True),
    _since_0_18(
        "0.18.0",
        "build_connector_worker_meta",
        sync_only=(SchedulerLoop.BALANCE, SchedulerLoop.DYNAMIC_BATCH),
        sync_only_with_groups=(SchedulerLoop.RECOMPUTE,),
        failure_channel=FailureChannel.BLOCK_IDS,
        handshake=HandshakeSupport.SHARED,
    ),
    _since_0_18(
        "0.23.0",
        "set_xfer_handshake_metadata_pp_aware",
        resumes_state=True,
        starves_state_loads=(SchedulerLoop.BALANCE, SchedulerLoop.PROFILING_CHUNK),
        balances_producers=True,
        failure_channel=FailureChannel.BLOCK_IDS,
        handshake=HandshakeSupport.SHARED,
    ),
    _since_0_18(
        "0.30.0",
        "get_transfer_results",
        resumes_state=True,
        failure_channel=FailureChannel.REQUEST_IDS,
        orders_pipeline_drafts=True,
        usual_role=Role.PRODUCER,
        handshake=HandshakeSupport.SHARED,
    ),
    _since_0_18(
        "0.35.0",
        "may_load_async",
        resumes_state=True,
        failure_channel=FailureChannel.REQUEST_IDS,
        usual_role=Role.PRODUCER,
        handshake=HandshakeSupport.OWN,
        has_ray_graph=False,
        orders_state_copies=True,
    ),
)


def installed_release() -> Release:
    """The newest row whose marker hook vLLM has, so an unknown release gets the row before it."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    return next(row for row in reversed(RELEASES) if hasattr(KVConnectorBase_V1, row.marker))


def minor_version() -> int:
    """vllm-ascend's minor version, such as 23 for 0.23.0.post1."""
    return _minor_version_of("vllm-ascend")


@cache
def vllm_minor_version() -> int:
    return _minor_version_of("vllm")


def _minor_version_of(distribution: str) -> int:
    # A build from source may have no version number. Its hooks still give the row that it is past.
    numbers = installed_release().version, _version(distribution)
    return max(int(match[1]) for number in numbers if (match := re.match(r"0\.(\d+)", number)))


def capabilities(
    vllm_config: VllmConfig, groups: Sequence[Group], blocking: bool = False
) -> Capabilities:
    """Combines the installed release's row with this engine's scheduler, executor and groups.

    `blocking` is the setting `blocking_loads`. It may differ between an engine's hosts, so workers
    must follow the load mode in the scheduler's plan, and not their own.
    """
    release = installed_release()
    loop = scheduler_loop(vllm_config)
    several_groups = len(groups) > 1
    sync_only = release.sync_only + (release.sync_only_with_groups if several_groups else ())
    hears_every_rank = _hears_every_rank(vllm_config, release)

    reason = _no_load_reason(vllm_config, release, groups)
    is_async = release.loads_async and loop not in sync_only and hears_every_rank
    # `blocking` applies only to one group of full attention. With other caches the runner may copy
    # a block, such as a recurrent state, before any hook of the step can fill it.
    if blocking and [group.retention for group in groups] == [Retention.ALL]:
        is_async = False
    load = LoadMode.ASYNC if is_async else LoadMode.SYNC

    channel = release.failure_channel
    # Given failed block ids, the scheduler unpacks exactly one block table, and crashes on more.
    if channel is FailureChannel.BLOCK_IDS and several_groups:
        channel = FailureChannel.NONE

    versions = [_version("vllm"), _version("vllm-ascend")]
    has_drafter = vllm_config.speculative_config is not None
    has_our_worker = _is(vllm_config.parallel_config.worker_cls, WORKER_0_9_2)
    return Capabilities(
        release="vLLM {} with vllm-ascend {}".format(*versions),
        tested=all(re.match(rf"{re.escape(release.version)}(?!\d|\.\d)", v) for v in versions),
        defers_lookup=release.defers_lookup and loop is not SchedulerLoop.ASCEND,
        load=LoadMode.NONE if reason else load,
        no_load_reason=reason,
        failure_channel=channel,
        draft_kv_lags=has_drafter and not release.saves_after_drafter,
        hit_must_leave_image=loop is SchedulerLoop.ASCEND,
        spans_hosts=release.handshake is not HandshakeSupport.NONE and hears_every_rank,
        calls_worker_hooks=release.calls_worker_hooks or has_our_worker,
    )


def misplaces_drafts(vllm_config: VllmConfig) -> bool:
    """Whether vLLM's scheduler gets a step's draft tokens before that step's sampled token."""
    scheduler: Any = vllm_config.scheduler_config  # 0.9.2 has no `async_scheduling`
    return bool(
        vllm_config.speculative_config is not None
        and vllm_config.parallel_config.pipeline_parallel_size > 1
        and not installed_release().orders_pipeline_drafts
        and not scheduler.async_scheduling
    )


def state_lags_last_step(vllm_config: VllmConfig) -> bool:
    """Whether a recurrent state that a request's last step reaches may be unwritten after it.

    With drafts the runner copies a state into its block after sampling. Before 0.35 it does so on
    another stream. An early pipeline stage does so steps later, and not for a finished request.
    """
    has_stages = vllm_config.parallel_config.pipeline_parallel_size > 1
    return vllm_config.speculative_config is not None and (
        has_stages or not installed_release().orders_state_copies
    )


def sends_handshake(worker_connector: object) -> bool:
    """Whether `get_handshake_metadata` may answer.

    Before 0.35, MultiConnector gives every child the first answer of any child, so ours would
    replace a transfer connector's. Only a worker can tell that it is such a child. The scheduler
    side must ignore a handshake that is not ours.
    """
    from vllm.distributed import kv_transfer

    handshake = installed_release().handshake
    if handshake is HandshakeSupport.SHARED and kv_transfer.has_kv_transfer_group():
        return kv_transfer.get_kv_transfer_group() is worker_connector
    return handshake is not HandshakeSupport.NONE


def scheduler_loop(vllm_config: VllmConfig) -> SchedulerLoop:
    """Goes by the options too: some of vllm-ascend's classes run vLLM's loop until enabled."""
    config: Any = vllm_config.scheduler_config  # up to 0.11, it has `chunked_prefill_enabled`
    extra = vllm_config.additional_config or {}
    name = _qualified_name(config.scheduler_cls)
    role = getattr(vllm_config.kv_transfer_config, "kv_role", None)
    if type(config).__name__ == "AscendSchedulerConfig" or name.endswith(".AscendScheduler"):
        return SchedulerLoop.STOCK if config.chunked_prefill_enabled else SchedulerLoop.ASCEND
    if name.endswith(".SchedulerDynamicBatch"):
        return SchedulerLoop.DYNAMIC_BATCH
    if ".ProfilingChunk" in name:
        return SchedulerLoop.PROFILING_CHUNK
    if installed_release().balances_producers and role == Role.PRODUCER:
        return SchedulerLoop.BALANCE
    if name.endswith("RecomputeScheduler") or extra.get("recompute_scheduler_enable"):
        return SchedulerLoop.RECOMPUTE
    if (
        extra.get("enable_balance_scheduling")
        or extra.get("scheduler_config", {}).get("enable_balance_scheduling")
        or os.environ.get("VLLM_ASCEND_BALANCE_SCHEDULING", "0") != "0"
    ):
        return SchedulerLoop.BALANCE
    return SchedulerLoop.STOCK


def _hears_every_rank(vllm_config: VllmConfig, release: Release) -> bool:
    """Whether the scheduler gets the connector's output from every pipeline stage.

    If it does not, a request in WAITING_FOR_REMOTE_KVS would wait for the earlier stages forever.
    """
    from vllm import envs

    parallel = vllm_config.parallel_config
    return not (
        release.has_ray_graph
        and parallel.distributed_executor_backend == "ray"
        and parallel.pipeline_parallel_size > 1
        and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", False)
    )


def _no_load_reason(
    vllm_config: VllmConfig, release: Release, groups: Sequence[Group]
) -> str | None:
    kept = {group.retention for group in groups}
    if Retention.SNAPSHOT in kept and not release.resumes_state:
        return (
            "this vLLM's scheduler cannot resume a model with recurrent state from an external "
            "cache. Use vllm-ascend 0.23.0 or later."
        )
    if Retention.SNAPSHOT in kept and not _hears_every_rank(vllm_config, release):
        return (
            "recurrent state must be loaded in the background, and this Ray executor does not "
            "report that from every pipeline stage. Use --distributed-executor-backend mp."
        )
    if Retention.SNAPSHOT in kept and scheduler_loop(vllm_config) in release.starves_state_loads:
        return (
            "with recurrent state, this scheduler would keep a request with a hit waiting "
            "forever. Use the role kv_both, and remove enable_balance_scheduling and "
            "profiling_chunk_config from --additional-config."
        )
    if (
        kept & {Retention.WINDOW, Retention.SNAPSHOT}
        and scheduler_loop(vllm_config) is SchedulerLoop.DYNAMIC_BATCH
        and vllm_config.cache_config.enable_prefix_caching
    ):
        return (
            "SchedulerDynamicBatch would put the blocks before a hit's window, which nothing "
            "fills, in the device's prefix cache. Add --disable-hybrid-kv-cache-manager, or remove "
            "SLO_limits_for_dynamic_batch from --additional-config."
        )
    return None if release.calls_worker_hooks else _missing_on_0_9_2(vllm_config)


def _missing_on_0_9_2(vllm_config: VllmConfig) -> str | None:
    causes, cures = [], []
    if not _is(vllm_config.parallel_config.worker_cls, WORKER_0_9_2):
        causes.append("its worker does not hand the KV cache to a connector")
        cures.append(f"add `--worker-cls {WORKER_0_9_2}` to the launch line")
    if scheduler_loop(vllm_config) is SchedulerLoop.ASCEND and not _is(
        vllm_config.scheduler_config.scheduler_cls, SCHEDULER_0_9_2
    ):
        causes.append("its AscendScheduler discards a connector's hits")
        cures.append(
            f'add `"scheduler_cls": "{SCHEDULER_0_9_2}"` to "ascend_scheduler_config" in '
            "--additional-config"
        )
    if not causes:
        return None
    return f"on this vllm-ascend {' and '.join(causes)}. To get hits, {', and '.join(cures)}."


def _is(cls: str | type | None, name: str) -> bool:
    return _qualified_name(cls) == name


def _qualified_name(cls: str | type | None) -> str:
    return f"{cls.__module__}.{cls.__qualname__}" if isinstance(cls, type) else str(cls)


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"
