"""The steps that --report adds to the doctor's checks, with a store and a disk of their own."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from lmcache_ascend.bench.results import Invalid
from lmcache_ascend.bench.store import running_store
from lmcache_ascend.cli import bench, status
from lmcache_ascend.cli.doctor import trials
from lmcache_ascend.cli.doctor.findings import Finding, Level, describe, info, problem
from lmcache_ascend.cli.doctor.options import Options
from lmcache_ascend.cli.doctor.steps import Step
from lmcache_ascend.config import Settings
from lmcache_ascend.config.settings import variable
from lmcache_ascend.testing import simulation

TIMEOUT_FACTOR = 3  # an engine in graph mode compiles the model first
_POOL_BYTES = 1 << 30
# A request waits for the store however busy the host is, so that a miss is a fault.
_STORE_SETTINGS = {"max_local_disk_size": 1.0, "lookup_timeout": 60.0, "tier_timeout": 60.0}
_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the stack of a crash or hang is the worker's
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    **simulation.NO_USAGE_REPORTS,
}


def sections(
    settings: Settings, options: Options, cleanup: ExitStack
) -> dict[str, Iterator[Finding]]:
    """The steps' files stay until `cleanup` is closed."""
    if not (simulation.has_real_torch_npu() or simulation.is_simulated()):
        return {"Small engine": iter([info("not run", "torch-npu is not installed")])}
    folder = tempfile.TemporaryDirectory(prefix="lmcache-ascend-", ignore_cleanup_errors=True)
    checklist = _Checklist(Path(cleanup.enter_context(folder)), settings, options)
    return {"Small engine": checklist.engines(), "Benchmark": checklist.benchmark()}


def _label_simulation() -> Iterator[Finding]:
    if simulation.is_simulated():
        yield info("device", "simulated: no time or speed below is an NPU's")


class _Checklist:
    def __init__(self, folder: Path, settings: Settings, options: Options) -> None:
        self._folder, self._settings, self._options = folder, settings, options

    def engines(self) -> Iterator[Finding]:
        """Tries upstream's default, and then eager mode if that fails."""
        yield from _label_simulation()
        for is_eager in False, True:
            mode = "eager" if is_eager else "graph"
            if (yield from self._with_store(f"{mode} mode", trials.save_and_hit, is_eager)):
                yield from self._with_store("restart", trials.hit_after_restart, is_eager)
                return
            # This tells a fault of the connector's from one of upstream's.
            control = self._step(f"{mode}, no connector", Level.WARNING)
            yield from control.run(
                partial(trials.answer, trials.Setup(self._folder, is_eager, None))
            )

    def benchmark(self) -> Iterator[Finding]:
        yield from _label_simulation()
        yield from self._step("benchmark", Level.WARNING).run(trials.benchmark)

    def _with_store(
        self, name: str, trial: Callable[[trials.Setup], Iterator[Finding]], is_eager: bool
    ) -> Generator[Finding, None, bool]:
        """Each engine gets a new store, and the engines of one mode share a disk."""
        disk = self._folder / ("eager-disk" if is_eager else "graph-disk")
        try:
            with running_store(_POOL_BYTES, local_disk=str(disk), **_STORE_SETTINGS) as store:
                setup = trials.Setup(self._folder, is_eager, store.settings)
                passed = yield from self._step(name).run(partial(trial, setup))
                store.wait_until_idle()
                yield info("its store", "\n".join(filter(None, status.describe(store.status()))))
        except (Invalid, OSError) as error:
            yield problem(name, describe(error), "See the findings on memory and the store above.")
            return False
        return passed

    def _step(self, name: str, severity: Level = Level.PROBLEM) -> Step:
        seconds = TIMEOUT_FACTOR * self._options.timeout_seconds
        folder = self._folder / name.replace(",", "").replace(" ", "-")
        return Step(name, folder, self._environment(), seconds, severity)

    def _environment(self) -> dict[str, str]:
        env = {k: v for k, v in os.environ.items() if not bench.is_operators_setting(k)}
        env |= {variable(name): str(getattr(self._settings, name)) for name in bench.COPY_SETTINGS}
        if device := self._options.device:  # vLLM takes the first device that it sees
            visible = env.get("ASCEND_RT_VISIBLE_DEVICES")
            chosen = "".join(visible.split(",")[device : device + 1]) if visible else str(device)
            env["ASCEND_RT_VISIBLE_DEVICES"] = chosen
        return env | _VARIABLES
