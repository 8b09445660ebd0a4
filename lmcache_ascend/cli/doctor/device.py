"""The probe of the NPU: copies KV there and back by each route, and compares the bytes.

Each route's trial has a process of its own, since a fault on the device would fail all later ones.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from lmcache_ascend.cli.doctor.child import temporary_child
from lmcache_ascend.cli.doctor.findings import Finding, describe, info, problem, warning
from lmcache_ascend.cli.doctor.options import Options
from lmcache_ascend.cli.doctor.packages import NO_ENGINE
from lmcache_ascend.config import Settings

if TYPE_CHECKING:
    from lmcache_ascend.npu.probe import Trial
    from lmcache_ascend.npu.routes import CopyPath

_NPU_BYTES, _FAKE_NPU_BYTES = 256 << 20, 8 << 20
_CORE_COUNTS = 1, 2, 4, 8, 16
_ENOUGH = 0.9  # of the best speed: more cores than reach this are better left to the model
_TRIAL_SHARE = 0.8  # of --timeout, so that a trial that hangs is ended before the whole probe is
CURE = (
    "Source CANN's set_env.sh. In a container, pass /dev/davinci* and mount the driver, as "
    "docker/run does. `npu-smi info` should list the device as healthy and free."
)


def check(settings: Settings, options: Options) -> Iterator[Finding]:
    try:
        import torch
        import torch_npu

        torch.npu.set_device(options.device)
        chip = f"{torch.npu.get_device_name(options.device)}, {torch.npu.device_count()} device(s)"
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError)
        yield problem("chip", describe(error), NO_ENGINE if is_absent else CURE)
        return
    from lmcache_ascend.npu import kernel, routes

    is_fake = getattr(torch_npu, "IS_FAKE", False)
    yield info("chip", f"{chip}, simulated: no speed below is an NPU's" if is_fake else chip)
    paths = routes.candidates()
    try:
        yield info("kernel library", kernel.find_library())
    except kernel.KernelUnavailable as error:
        paths = [path for path in paths if path.copier != "kernel"]
        yield warning("kernel library", str(error), "Until then, torch operators copy more slowly.")

    nbytes, results = _FAKE_NPU_BYTES if is_fake else _NPU_BYTES, {}
    run = partial(_in_own_process, nbytes, settings.has_lower_tier, options)
    for path in paths:
        (trial,) = run(path, [settings.copy_cores])
        results[path] = trial
        if trial.problem:
            cure = "Remove that cause, or leave it to another route."
            yield warning(", ".join(path), trial.problem, cure)
        else:
            speeds = f"save {trial.save_gbps:.2f} GB/s, load {trial.load_gbps:.2f} GB/s"
            yield info(", ".join(path), f"byte-exact, {speeds}")

    if not (chosen := _choice_of_engines(settings, results)):
        is_forced = any(not trial.problem for trial in results.values())
        cure = "Unset LMCACHE_ASCEND_ROUTE and LMCACHE_ASCEND_COPIER." if is_forced else CURE
        yield problem("engines will use", "no route that the settings allow works", cure)
        return
    yield info("engines will use", ", ".join(chosen))
    if chosen.copier == "kernel":
        most = kernel.vector_cores(torch.device("npu", options.device))
        counts = sorted({min(count, most) for count in (*_CORE_COUNTS, settings.copy_cores, most)})
        trials = dict(zip(counts, run(chosen, counts), strict=True))
        yield from recommend_cores(trials, settings.copy_cores)


def _choice_of_engines(settings: Settings, results: "dict[CopyPath, Trial]") -> "CopyPath | None":
    from lmcache_ascend.npu import probe, routes

    def result_of(path: "CopyPath") -> "Trial":
        return results.get(path) or probe.Trial(*path, "there is no kernel library")

    try:
        *_, last = probe.trials_in_turn(settings.route, settings.copier, result_of)
    except routes.CopyPathError:
        return None
    return None if last.problem else routes.CopyPath(last.route, last.copier)


def recommend_cores(trials: "dict[int, Trial]", in_use: int) -> Iterator[Finding]:
    """`trials` are by their number of vector cores."""
    if failed := [count for count, trial in trials.items() if trial.problem]:
        detail = f"with {failed[0]}: {trials[failed[0]].problem}"
        yield warning("vector cores", detail, f"Keep LMCACHE_ASCEND_COPY_CORES at {in_use}.")
        return
    speeds = {count: trial.load_gbps for count, trial in trials.items()}
    listed = ", ".join(f"{count}: {gbps:.2f}" for count, gbps in speeds.items())
    yield info("load by vector cores", f"{listed} GB/s")
    fewest = min(count for count in speeds if speeds[count] >= _ENOUGH * max(speeds.values()))
    detail = f"{fewest}, the fewest that reach {_ENOUGH:.0%} of the best speed"
    advice = "" if fewest == in_use else f". Set LMCACHE_ASCEND_COPY_CORES={fewest}; it is {in_use}"
    yield info("recommended cores", detail + advice)


def _in_own_process(
    nbytes: int, populate: bool, options: Options, path: "CopyPath", counts: Sequence[int]
) -> "list[Trial]":
    """A trial for each number of cores. They all fail if the process crashes or hangs."""
    from lmcache_ascend.npu.probe import Trial

    with temporary_child(_TRIAL_SHARE * options.timeout_seconds) as child:
        trials = list(child.run(partial(_try, nbytes, populate, options.device, path, counts)))
    if len(trials) == len(counts):
        return trials
    return [Trial(*path, f"its process {child.ending or 'gave no answer'}")] * len(counts)


def _try(
    nbytes: int, populate: bool, device: int, path: "CopyPath", counts: Sequence[int]
) -> "Iterator[Trial]":
    """The trial's process. It takes its memory as a store does, since page size affects speed."""
    import torch
    import torch_npu  # noqa: F401

    from lmcache_ascend.npu import acl, probe
    from lmcache_ascend.store.process.pool import SharedPool

    try:
        with closing(SharedPool(nbytes, populate)) as pool:
            trials = probe.survey(torch.device("npu", device), pool.fd, pool.size, [path], counts)
    except Exception as error:
        trials = [probe.Trial(*path, acl.describe(error))] * len(counts)
    yield from trials
