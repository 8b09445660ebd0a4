"""Checks that import torch, vLLM or LMCache. Each runs apart, since those can crash or hang."""

import argparse
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress

from lmcache_ascend.cli.doctor.findings import Finding, describe, guarded, info, problem, warning
from lmcache_ascend.cli.doctor.packages import NO_ENGINE
from lmcache_ascend.config import Settings
from lmcache_ascend.install import LMCACHE_PIP_ARGUMENTS, lmcache_problem, pip_command

_NPU_BYTES, _FAKE_NPU_BYTES = 256 << 20, 8 << 20
_NO_DEVICE = (
    "Source CANN's set_env.sh. In a container, pass /dev/davinci* and mount the driver, as "
    "docker/run does. `npu-smi info` should list the device as healthy and free."
)


def run(name: str, settings: Settings, options: argparse.Namespace) -> Iterator[Finding]:
    """The probe's findings, and then how it ended if it did not finish."""
    code = f"from {__name__} import _serve; _serve()"
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    # Files, not pipes: a grandchild that outlives the probe could hold a pipe open.
    with tempfile.TemporaryFile() as answers, tempfile.TemporaryFile() as log:
        probe = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.PIPE,
            stdout=answers,
            stderr=log,
            env={**os.environ, "PYTHONPATH": path},
            start_new_session=True,
        )
        try:
            probe.communicate(pickle.dumps((name, settings, options.device)), options.timeout)
            ending = probe.returncode and f"ended with status {probe.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"did not finish in {options.timeout:g} seconds"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(probe.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a driver call may not even be killed
                probe.wait(5)
        answers.seek(0)
        yield from (Finding(*json.loads(line)) for line in answers)
        if ending:
            log.seek(0)
            last_lines = log.read().decode(errors="replace").splitlines()[-5:]
            detail = "\n".join([f"the check {ending}", *last_lines])
            yield problem(name, detail, _PROBES[name][1])


def _serve() -> None:
    name, settings, device_index = pickle.load(sys.stdin.buffer)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print to stdout
    for finding in guarded(_PROBES[name][0](settings, device_index)):
        print(json.dumps(finding), file=answers, flush=True)
    os._exit(0)  # a hung tier or device would hold up an orderly exit


def _engine(settings: Settings, device_index: int) -> Iterator[Finding]:
    try:
        from lmcache_ascend.integration.vllm import lmcache_ascend_connector_v1, releases
    except Exception as error:
        yield problem("connector", f"it does not import: {describe(error)}", NO_ENGINE)
        return
    import vllm

    yield info("connector", f"{lmcache_ascend_connector_v1.__name__} imports")
    release = releases.installed_release()
    if not release.calls_worker_hooks:
        cure = f"Launch with --worker-cls {releases.WORKER_0_9_2}. The log says if more is needed."
        yield warning("release", f"{release.version} calls no connector by itself", cure)
    elif vllm.__version__.startswith(release.version):
        yield info("release", f"{release.version} is tested")
    else:
        tested = ", ".join(row.version for row in releases.RELEASES)
        detail = f"{vllm.__version__} is untested, and is treated as {release.version}"
        yield warning("release", detail, f"If it misbehaves, use one of {tested}.")


def _device(settings: Settings, device_index: int) -> Iterator[Finding]:
    try:
        import torch
        import torch_npu

        torch.npu.set_device(device_index)
        chip = f"{torch.npu.get_device_name(device_index)}, {torch.npu.device_count()} device(s)"
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError)
        yield problem("chip", describe(error), NO_ENGINE if is_absent else _NO_DEVICE)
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
    trials = probe.survey(torch.device("npu", device_index), nbytes)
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
        cure = "Unset LMCACHE_ASCEND_ROUTE and LMCACHE_ASCEND_COPIER." if is_forced else _NO_DEVICE
        yield problem("engines will use", "no route that the settings allow works", cure)


def _store(settings: Settings, device_index: int) -> Iterator[Finding]:
    from lmcache_ascend.store.address import Address
    from lmcache_ascend.store.environment import prepare_for_lmcache

    try:
        address = Address.of(settings)
        address.create()
        state = "a store is running" if address.connect() else "an engine will start the store"
        yield info("socket directory", f"{address.directory}: {address.note or state}")
    except OSError as error:
        cure = "Set LMCACHE_ASCEND_STORE_DIR to a directory that this user can write."
        yield problem("socket directory", describe(error), cure)
    if lmcache_problem():
        yield info("storage manager", "not tried, without the right lmcache")
        return
    try:
        prepare_for_lmcache()
        from lmcache_ascend.store.manager import Manager
        from lmcache_ascend.store.pool import Pool

        Manager(Pool(4 << 20))
    except Exception as error:
        yield problem("storage manager", f"it does not start: {describe(error)}", _BROKEN_LMCACHE)
        return
    yield info("storage manager", "starts")
    from lmcache_ascend.cli.doctor import tiers

    yield from tiers.check(settings)


_BROKEN_LMCACHE = "Install any module that is named as missing, or else run: " + pip_command(
    "--force-reinstall", *LMCACHE_PIP_ARGUMENTS
)
# Each probe, and the cure if it crashes or hangs.
_PROBES: dict[str, tuple[Callable[[Settings, int], Iterator[Finding]], str]] = {
    "engine": (_engine, f"See whether `python -c 'import vllm'` works. {NO_ENGINE}"),
    "device": (_device, _NO_DEVICE),
    "store": (_store, _BROKEN_LMCACHE),
}
