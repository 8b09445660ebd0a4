import ctypes
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lmcache_ascend.store.tiers.remote.mooncake_setup import Device, _address_towards, _set_up
from lmcache_ascend.testing.mooncake import search_paths
from lmcache_ascend.testing.remotes import find_program, unshare


@pytest.mark.slow
def test_the_tier_against_a_real_master(request):
    """In a process of its own, since the client needs its libraries' path from the start."""
    find_program("mooncake_master"), find_program("ip")
    checks = Path(__file__).with_name("mooncake_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--show-capture=no", checks]
    run = subprocess.run(
        [*unshare("--net"), *command],
        cwd=request.config.rootpath,
        env=os.environ | search_paths(),
        capture_output=True,
        errors="replace",
    )
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout


@pytest.mark.fake_npu
def test_a_build_for_ascend_gets_a_device_on_each_thread_unless_tcp_is_forced(npu, monkeypatch):
    """The fake NPU has loaded ACL, as importing such a build does."""

    def device_after_select(index):
        def on_thread():
            device.select()
            found = ctypes.c_int32(-1)
            ctypes.CDLL("libascendcl.so").aclrtGetDevice(ctypes.byref(found))
            return found.value

        device = Device({"ascend_device": index})
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(on_thread).result()

    monkeypatch.delenv("MC_FORCE_TCP", raising=False)
    assert device_after_select(1) == 1
    with pytest.raises(OSError, match=r"NPU 99 cannot be used.*protocol=tcp"):
        device_after_select(99)
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    assert device_after_select(1) != 1


def test_the_master_s_own_host_does_not_tell_others_to_use_loopback():
    with socket.create_server(("127.0.0.1", 0)) as master:
        assert _address_towards(f"127.0.0.1:{master.getsockname()[1]}", 60) == socket.gethostname()


def test_without_mooncake_no_wheel_is_advised_that_would_overwrite_an_image_s_build(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.store", None)
    with pytest.raises(OSError, match="images have it") as raised:
        _set_up({})
    assert "pip" not in str(raised.value)
