"""The launch line that selects each scheduler class of the installed release."""

import ast
import importlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import vllm_ascend

from lmcache_ascend.integration.vllm.compat.releases import (
    SCHEDULER_0_9_2,
    WORKER_0_9_2,
    installed_release,
)
from lmcache_ascend.testing.rig import OURS
from lmcache_ascend.testing.rig.compat import since

USUAL_ROLE = installed_release().usual_role.value
_PACKAGE = Path(vllm_ascend.__file__).parent
_BALANCE = "vllm_ascend.patch.platform.patch_balance_schedule"
_PROFILING = "vllm_ascend.core.scheduler_profiling_chunk"


def shipped():
    """The scheduler classes in vllm-ascend's source."""
    sources = [*_PACKAGE.glob("core/*.py"), *_PACKAGE.glob("patch/platform/*balance*.py")]
    return {
        node.name
        for source in sources
        for node in ast.parse(source.read_text()).body
        if isinstance(node, ast.ClassDef)
        and any(ast.unparse(base).endswith("Scheduler") for base in node.bases)
    }


@dataclass(frozen=True)
class Scheduler:
    name: str  # of the class that the launch line must give
    is_async: bool = False
    extra: dict = field(default_factory=dict)  # for --additional-config
    role: str = USUAL_ROLE
    launch: dict = field(default_factory=dict)

    def __str__(self):
        return self.name if self.role in (USUAL_ROLE, "kv_consumer") else f"{self.name}-{self.role}"

    def options(self, monkeypatch, given):
        options = {"connector": OURS | {"kv_role": self.role}, **self.launch}
        if since("0.11"):
            options["async_scheduling"] = self.is_async
        else:
            options["worker_cls"] = WORKER_0_9_2
        options |= given
        options["additional_config"] = self.extra | given.get("additional_config", {})
        if self.name == "BalanceScheduler" and not since("0.22"):
            _patch_as_the_variable_would(monkeypatch)
        return options


def _patch_as_the_variable_would(monkeypatch):
    """This release reads it once, at import, and then replaces vLLM's class for good."""
    importlib.import_module("vllm.v1.core.sched.async_scheduler")
    module = importlib.import_module("vllm.v1.core.sched.scheduler")
    monkeypatch.setenv("VLLM_ASCEND_BALANCE_SCHEDULING", "1")
    monkeypatch.setattr(module, "Scheduler", module.Scheduler)
    module.Scheduler = importlib.import_module(_BALANCE).BalanceScheduler


def _switch(**settings):
    return {"scheduler_config": settings} if since("0.30") else settings


def _both(name, async_name=None, **fields):
    return [Scheduler(name, **fields), Scheduler(async_name or f"Async{name}", True, **fields)]


def _ascend_schedulers():
    enabled = {"enabled": True}
    ascend = enabled if since("0.11") else enabled | {"scheduler_cls": SCHEDULER_0_9_2}
    recompute = {"recompute_scheduler_enable": True}
    dyntra = {"dyntra_lb_config": enabled | {"mode": "static", "start_step": 0}}
    append = {"decoder_append_prefill_enable": True}
    decoder = {"role": "kv_consumer"}
    decoders = decoder | {"launch": {"data_parallel_size": 2}}
    # Enabling it by its setting would also patch every later engine to profile a real model.
    profiling = [
        Scheduler(name, "Async" in name, launch={"scheduler_cls": f"{_PROFILING}.{name}"})
        for name in ("ProfilingChunkScheduler", "ProfilingChunkAsyncScheduler")
    ]
    return [
        Scheduler("AscendScheduler", extra={"ascend_scheduler_config": ascend}),
        Scheduler(
            "BalanceScheduler",
            extra=_switch(enable_balance_scheduling=True) if since("0.22") else {},
            role="kv_both",
        ),
        Scheduler("SchedulerDynamicBatch", extra={"SLO_limits_for_dynamic_batch": 50}),
        *profiling,
        *_both("RecomputeScheduler", extra=_switch(**recompute), **decoder),
        *_both("DyntraLBScheduler", extra=_switch(**dyntra), **decoders),
        *_both("DyntraLBRecomputeScheduler", extra=_switch(**dyntra, **recompute), **decoders),
        *_both("DecoderAppendPrefillScheduler", extra=_switch(**append), **decoder),
        *_both(
            "DecoderAppendPrefillRecomputeScheduler",
            extra=_switch(**append, **recompute),
            **decoder,
        ),
        *_both(
            "BatchJobAwareScheduler",
            "BatchJobAwareAsyncScheduler",
            extra=_switch(batch_job_sched_config=enabled),
        ),
        Scheduler(
            "ShortRequestFirstAsyncScheduler", True, _switch(short_request_first_config=enabled)
        ),
    ]


STOCK = _both("Scheduler") if since("0.11") else [Scheduler("Scheduler")]
DEFAULT = STOCK[-1] if since("0.18") else STOCK[0]
_NAMES = shipped()
_SHIPPED = [scheduler for scheduler in _ascend_schedulers() if scheduler.name in _NAMES]
# Its constructor has fallen behind vLLM's, so no engine at all starts with it.
BROKEN = [s for s in _SHIPPED if s.name == "SchedulerDynamicBatch" and since("0.22")]
_OTHER_ROLE = [replace(DEFAULT, role="kv_both")] if USUAL_ROLE != "kv_both" else []
ALL = STOCK + _OTHER_ROLE + [scheduler for scheduler in _SHIPPED if scheduler not in BROKEN]
# On 0.11 vLLM refuses a drafter together with asynchronous scheduling.
DRAFTING = [scheduler for scheduler in ALL if since("0.18") or not scheduler.is_async]


def named(*names):
    return [scheduler for scheduler in ALL if scheduler.name in names]


def with_stages(scheduler=DEFAULT):
    """The nearest launch line that has no wrong answers with pipeline stages."""
    if since("0.35") or not since("0.23"):
        return scheduler
    return replace(scheduler, role="kv_both") if since("0.30") else STOCK[0]
