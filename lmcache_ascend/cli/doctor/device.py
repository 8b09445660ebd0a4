"""The probe of the NPU: copies KV there and back by each route, and compares the bytes."""

from collections.abc import Iterator

from lmcache_ascend.cli.doctor.findings import Finding, describe, info, problem, warning
from lmcache_ascend.cli.doctor.options import Options
from lmcache_ascend.cli.doctor.packages import NO_ENGINE
from lmcache_ascend.config import Settings

_NPU_BYTES, _FAKE_NPU_BYTES = 256 << 20, 8 << 20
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
    from lmcache_ascend.npu import kernel, probe

    is_fake = getattr(torch_npu, "IS_FAKE", False)
    yield info("chip", f"{chip}, simulated: no speed below is an NPU's" if is_fake else chip)
    copiers = {"kernel", "torch"}
    try:
        yield info("kernel library", kernel.find_library())
    except kernel.KernelUnavailable as error:
        copiers.remove("kernel")
        yield warning("kernel library", str(error), "Until then, torch operators copy more slowly.")

    nbytes = _FAKE_NPU_BYTES if is_fake else _NPU_BYTES
    trials = probe.survey(torch.device("npu", options.device), nbytes)
    usable = [
        f"{trial.route}, {trial.copier}"
        for trial in trials
        if not trial.problem
        and settings.route in ("auto", trial.route)
        and settings.copier in ("auto", trial.copier)
    ]
    for trial in (trial for trial in trials if trial.copier in copiers):
        name = f"{trial.route}, {trial.copier}"
        if trial.problem:
            yield warning(name, trial.problem, "Remove that cause, or leave it to another route.")
        else:
            speeds = f"save {trial.save_gbps:.2f} GB/s, load {trial.load_gbps:.2f} GB/s"
            yield info(name, f"byte-exact, {speeds}")
    if usable:
        yield info("engines will use", usable[0])
    else:
        is_forced = any(not trial.problem for trial in trials)
        cure = "Unset LMCACHE_ASCEND_ROUTE and LMCACHE_ASCEND_COPIER." if is_forced else CURE
        yield problem("engines will use", "no route that the settings allow works", cure)
