"""What each release and scheduler allows. No other code compares versions."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

from vllm import envs
from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from lmcache_ascend.config import SettingsError
from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.log import get_logger

logger = get_logger(__name__)

Load = Literal["async", "sync", "none"]
FailureChannel = Literal["request_ids", "block_ids", "none"]

WORKER_0_9_2 = "lmcache_ascend.integration.vllm.ascend_0_9_2.Worker"
SCHEDULER_0_9_2 = "lmcache_ascend.integration.vllm.ascend_0_9_2.AscendScheduler"


@dataclass(frozen=True)
class Capabilities:
    """What the connector may do in this engine."""

    release: str
    tested: bool
    defers_lookup: bool  # get_num_new_matched_tokens may return None
    load: Load  # the best safe mode for this release, scheduler and these groups
    no_load_reason: str | None  # for "none": the cause, and what to add to the launch line
    failure_channel: FailureChannel  # "request_ids" is `failed_recving`
    draft_kv_lags: bool  # wait_for_save precedes the drafter, so save a step later
    hit_must_leave_image: bool  # end a hit before the last image ends, or the queue blocks
    spans_hosts: bool  # handshake and worker metadata exist; see also `sends_handshake`
    calls_worker_hooks: bool = True  # if not, caches are never registered and nothing is saved
    shares_engine_id: bool = True  # if not, `engine_id` may differ between the engine's processes


@dataclass(frozen=True)
class Release:
    """A row of the table."""

    version: str
    marker: str  # a connector hook that this release has and the row above lacks
    calls_worker_hooks: bool = True
    shares_engine_id: bool = True
    defers_lookup: bool = False
    loads_async: bool = False
    sync_only: tuple[str, ...] = ()  # schedulers that mishandle a request parked on a load
    sync_only_with_groups: tuple[str, ...] = ()  # those that do so if there are several groups
    resumes_state: bool = False  # takes an external hit for a model with recurrent state
    starves_state_loads: tuple[str, ...] = ()  # schedulers that never start such a load
    expects_state_from_connector: str | None = None  # a scheduler; see `check_scheduler`
    failure_channel: FailureChannel = "none"
    saves_after_drafter: bool = False
    has_ray_graph: bool = True  # a Ray executor that returns the last pipeline stage's output alone
    handshake: Literal["none", "shared", "own"] = "none"  # among MultiConnector's children


def _since_0_18(version: str, marker: str, **fields: Any) -> Release:
    return Release(
        version, marker, defers_lookup=True, loads_async=True, saves_after_drafter=True, **fields
    )


RELEASES = (
    # Only one rank's completions are read. MultiConnector draws new ids in every process.
    Release("0.9.2", "get_finished", calls_worker_hooks=False, shares_engine_id=False),
    # An abort frees the blocks of a parked request while they are being loaded.
    Release("0.11.0", "build_kv_connector_stats", defers_lookup=True),
    _since_0_18(
        "0.18.0",
        "build_connector_worker_meta",
        sync_only=("balance", "dynamic_batch"),
        sync_only_with_groups=("recompute",),
        failure_channel="block_ids",
        handshake="shared",
    ),
    _since_0_18(
        "0.23.0",
        "set_xfer_handshake_metadata_pp_aware",
        resumes_state=True,
        starves_state_loads=("balance", "profiling_chunk"),
        expects_state_from_connector="recompute",
        failure_channel="block_ids",
        handshake="shared",
    ),
    _since_0_18(
        "0.30.0",
        "get_transfer_results",
        resumes_state=True,
        expects_state_from_connector="balance",
        failure_channel="request_ids",
        handshake="shared",
    ),
    _since_0_18(
        "0.35.0",
        "may_load_async",
        resumes_state=True,
        expects_state_from_connector="balance",
        failure_channel="request_ids",
        handshake="own",
        has_ray_graph=False,
    ),
)


def installed_release() -> Release:
    """The newest row whose hook vLLM offers: an unknown release is taken for the one before it."""
    return next(row for row in reversed(RELEASES) if hasattr(KVConnectorBase_V1, row.marker))


def capabilities(vllm_config: Any, groups: Sequence[Group], blocking: bool = False) -> Capabilities:
    """`blocking` may differ between hosts, so workers take the way of loading from each plan."""
    release = installed_release()
    scheduler = _scheduler_loop(vllm_config)
    several_groups = len(groups) > 1
    sync_only = release.sync_only + (release.sync_only_with_groups if several_groups else ())

    calls_hooks = release.calls_worker_hooks or _is(
        vllm_config.parallel_config.worker_cls, WORKER_0_9_2
    )
    reason = _no_load_reason(vllm_config, release, groups)
    is_async = release.loads_async and scheduler not in sync_only
    # With other caches the runner may copy a block, such as a state, before any hook can fill it.
    if blocking and [group.retention for group in groups] == [Retention.ALL]:
        is_async = False
    load: Load = "async" if is_async and _hears_every_rank(vllm_config, release) else "sync"

    channel = release.failure_channel
    if channel == "block_ids" and several_groups:
        channel = "none"  # the scheduler unpacks exactly one block table, and dies on more

    versions = [_version("vllm"), _version("vllm-ascend")]
    return Capabilities(
        release="vLLM {} with vllm-ascend {}".format(*versions),
        tested=all(re.match(rf"{re.escape(release.version)}(?!\d|\.\d)", v) for v in versions),
        defers_lookup=release.defers_lookup and scheduler != "ascend",
        load="none" if reason else load,
        no_load_reason=reason,
        failure_channel=channel,
        draft_kv_lags=vllm_config.speculative_config is not None
        and not release.saves_after_drafter,
        hit_must_leave_image=scheduler == "ascend",
        spans_hosts=release.handshake != "none" and _hears_every_rank(vllm_config, release),
        calls_worker_hooks=calls_hooks,
        shares_engine_id=release.shares_engine_id,
    )


def check_scheduler(vllm_config: Any, kv_cache_config: Any) -> None:
    """Stops start-up where the mere presence of a connector would change answers.

    Given any connector, some schedulers take a hit in the device's attention blocks whether or not
    the recurrent state is there too, and count on the connector to send it. A prefill engine
    always can, but a cache cannot, and switching caching off would not help.
    """
    scheduler = _scheduler_loop(vllm_config)
    if not (
        scheduler == installed_release().expects_state_from_connector
        and vllm_config.cache_config.enable_prefix_caching
        and kv_cache_config.has_mamba_layers
        and len(kv_cache_config.kv_cache_groups) > 1
    ):
        return
    cause = (
        "With a KV connector, this release's %s resumes a model with recurrent state from the "
        "device's prefix cache even if that lacks the state, and then gives wrong answers. "
    )
    if scheduler == "balance":
        cure = "Remove enable_balance_scheduling from --additional-config."
        raise SettingsError(cause % "balance scheduling" + cure)
    # It runs only on decode engines, where a transfer connector beside us makes it right.
    logger.warning(
        cause + "Send it only requests that a transfer connector brings from a prefill engine, or "
        "remove recompute_scheduler_enable from --additional-config.",
        "RecomputeScheduler",
    )


def sends_handshake(worker_connector: object) -> bool:
    """Whether `get_handshake_metadata` may answer.

    Before 0.35, MultiConnector gives every child the first answer of any child, so ours would
    replace a transfer connector's. Only a worker can tell that it is such a child. The scheduler
    side must ignore a handshake that is not ours.
    """
    handshake = installed_release().handshake
    if handshake == "shared" and kv_transfer.has_kv_transfer_group():
        return kv_transfer.get_kv_transfer_group() is worker_connector
    return handshake != "none"


def _scheduler_loop(vllm_config: Any) -> str:
    """Whose scheduling loop runs. Ascend's classes fall back on vLLM's unless they are enabled."""
    config = vllm_config.scheduler_config
    extra = vllm_config.additional_config or {}
    name = _qualified_name(config.scheduler_cls)
    if type(config).__name__ == "AscendSchedulerConfig" or name.endswith(".AscendScheduler"):
        return "stock" if config.chunked_prefill_enabled else "ascend"
    if name.endswith(".SchedulerDynamicBatch"):
        return "dynamic_batch"
    if ".ProfilingChunk" in name:
        return "profiling_chunk"
    if name.endswith("RecomputeScheduler") or extra.get("recompute_scheduler_enable"):
        return "recompute"
    if (
        extra.get("enable_balance_scheduling")
        or extra.get("scheduler_config", {}).get("enable_balance_scheduling")
        or os.environ.get("VLLM_ASCEND_BALANCE_SCHEDULING", "0") != "0"
    ):
        return "balance"
    return "stock"


def _hears_every_rank(vllm_config: Any, release: Release) -> bool:
    """If not, a request parked on a load would wait for the earlier stages for ever."""
    parallel = vllm_config.parallel_config
    return not (
        release.has_ray_graph
        and parallel.distributed_executor_backend == "ray"
        and parallel.pipeline_parallel_size > 1
        and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", False)
    )


def _no_load_reason(vllm_config: Any, release: Release, groups: Sequence[Group]) -> str | None:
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
    if Retention.SNAPSHOT in kept and _scheduler_loop(vllm_config) in release.starves_state_loads:
        return (
            "with recurrent state, this scheduler would keep a request with a hit waiting for "
            "good. Remove enable_balance_scheduling or profiling_chunk_config from "
            "--additional-config."
        )
    if (
        kept & {Retention.WINDOW, Retention.SNAPSHOT}
        and _scheduler_loop(vllm_config) == "dynamic_batch"
        and vllm_config.cache_config.enable_prefix_caching
    ):
        return (
            "SchedulerDynamicBatch would put the blocks before a hit's window, which nothing "
            "fills, in the device's prefix cache. Add --disable-hybrid-kv-cache-manager, or remove "
            "SLO_limits_for_dynamic_batch from --additional-config."
        )
    return None if release.calls_worker_hooks else _missing_on_0_9_2(vllm_config)


def _missing_on_0_9_2(vllm_config: Any) -> str | None:
    causes, cures = [], []
    if not _is(vllm_config.parallel_config.worker_cls, WORKER_0_9_2):
        causes.append("its worker does not hand the KV cache to a connector")
        cures.append(f"add `--worker-cls {WORKER_0_9_2}` to the launch line")
    if _scheduler_loop(vllm_config) == "ascend" and not _is(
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
