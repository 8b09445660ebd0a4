"""Starts Mooncake's client, for whichever transport and build.

The client's `setup` holds the GIL, and takes over a minute to give up on a master. That would stop
the whole store, so a child process tries it first. This module is also that child's program.
"""

import ctypes
import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
import threading
from typing import Any

from lmcache_ascend.config.mooncake import NO_METADATA_SERVER
from lmcache_ascend.config.remote_url import Spec

_ACL_LIBRARY = "libascendcl.so"
_ACL_ALREADY_INITIALISED = 100002
_IGNORES_FORCED_TCP = "; before Mooncake 0.3.12, a build for Ascend needs protocol=ascend"
_TRIAL_SECONDS = 120.0
_ERROR_LINE = re.compile(r"^E\d{4} .*?\] (.*)", re.MULTILINE)  # as glog writes it
_HARMLESS_ERROR = "Local segment descriptor not found"  # logged by every start


class Device:
    """The NPU of a build for Ascend, which needs one for every transport unless TCP is forced."""

    def __init__(self, spec: Spec) -> None:
        """Call it after Mooncake is imported: only such a build loads ACL into a store."""
        self._index: int = spec.get("ascend_device", 0)
        self._thread = threading.local()
        self._acl = None if "MC_FORCE_TCP" in os.environ else _loaded_acl()
        if self._acl and (status := self._acl.aclInit(None)) not in (0, _ACL_ALREADY_INITIALISED):
            raise OSError(f"aclInit failed with ACL error {status}: use protocol=tcp")

    def select(self) -> None:
        """For the calling thread, since ACL keeps the current device by thread."""
        if self._acl and not getattr(self._thread, "has_device", False):
            if status := self._acl.aclrtSetDevice(self._index):
                raise OSError(
                    f"NPU {self._index} cannot be used (ACL error {status}): let the store see it, "
                    "set ascend_device, or use protocol=tcp"
                )
            self._thread.has_device = True


def start_client(spec: Spec, seconds: int) -> tuple[Any, Device]:
    """Lends this host's memory until the client is closed. Raises OSError with the cause.

    A host that is silent for `seconds` counts as gone.
    """
    for name, value in _variables(spec, seconds).items():
        os.environ.setdefault(name, value)
    spec = {"local_hostname": _address_towards(spec["master_server_addr"], seconds), **spec}
    _try_in_child({**spec, "global_segment_size": 0, "local_buffer_size": 0})
    return _set_up(spec)


def _variables(spec: Spec, seconds: int) -> dict[str, str]:
    """For the store's process only. In an engine they would change its own Mooncake's transfers."""
    return {
        # A build for Ascend installs that transport whatever `protocol` says.
        **({"MC_FORCE_TCP": "1"} if spec["protocol"] == "tcp" else {}),
        "MC_STORE_CLIENT_SETUP_RETRIES": "2",
        # A host that has lost power says nothing, and holds up the tier until these pass.
        "MC_TCP_PROGRESS_TIMEOUT_SEC": str(seconds),
        "MC_TCP_STATUS_TIMEOUT_SEC": str(seconds),
        # All calls at once, with two transfers for each object, are more than the default 1,024.
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "8192",
    }


def _address_towards(master: str, seconds: float) -> str:
    """This host's address on the way to the master. Other hosts seldom know a container's name."""
    if "://" in master:  # etcd or the like, which names the master
        return socket.gethostname()
    host, _, port = master.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), seconds) as connection:
            address = str(connection.getsockname()[0])
    except OSError as error:
        cause = error.strerror or error
        raise ConnectionError(f"the master cannot be reached ({cause})") from None
    # Other hosts would take the loopback address of the master's own host for theirs.
    return socket.gethostname() if ipaddress.ip_address(address).is_loopback else address


def _try_in_child(spec: Spec) -> None:
    try:
        trial = subprocess.run(
            [sys.executable, "-m", __name__],
            input=json.dumps(spec),  # not as arguments, which `ps` shows
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"its client did not start within {_TRIAL_SECONDS:g} s") from None
    if trial.returncode:
        logged = [line for line in _ERROR_LINE.findall(trial.stderr) if _HARMLESS_ERROR not in line]
        said = trial.stdout.splitlines()[-1:] or [f"its client ended with {trial.returncode}"]
        raise ConnectionError(": ".join(said + logged[:1]))


def _set_up(spec: Spec) -> tuple[Any, Device]:
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        raise OSError(
            f"its client does not load ({error}). vllm-ascend's images have it: run the store in "
            "one, with the engine's LD_LIBRARY_PATH"
        ) from None
    device = Device(spec)
    device.select()
    client = MooncakeDistributedStore()
    status = client.setup(
        spec["local_hostname"],
        spec["metadata_server"],
        spec["global_segment_size"],
        spec["local_buffer_size"],
        spec["protocol"],
        spec["rdma_devices"],
        spec["master_server_addr"],
        # Older builds do not take it.
        **({"tenant_id": spec["tenant_id"]} if "tenant_id" in spec else {}),
    )
    if status:
        cure = _IGNORES_FORCED_TCP if "MC_FORCE_TCP" in os.environ and _loaded_acl() else ""
        raise ConnectionError(f"its client does not start (error {status}{cure})")
    return client, device


def _loaded_acl() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_ACL_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def _run_trial() -> int:
    spec = json.load(sys.stdin)
    try:
        client, _ = _set_up(spec)
    except OSError as error:
        print(error, flush=True)
        return 1
    if (spec["protocol"], spec["metadata_server"]) != ("tcp", NO_METADATA_SERVER):
        client.close()  # it takes a second, and otherwise there is nothing to give back
    return 0


if __name__ == "__main__":
    os._exit(_run_trial())
