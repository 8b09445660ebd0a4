"""A test's subprocesses end with it, explain their failures, and stay on loopback."""

import os
import socket
import sys

import psutil
import pytest

from lmcache_ascend.testing.engine import Engine
from lmcache_ascend.testing.process import LoggedProcess, ProcessError
from lmcache_ascend.testing.server import Server
from lmcache_ascend.testing.store import is_running, wait_until


def test_ending_a_process_ends_its_children_too(tmp_path):
    process = LoggedProcess(["sh", "-c", "sleep 600 & echo $!; wait"], tmp_path / "log", os.environ)
    grandchild = int(wait_until(process.read_log, "the grandchild's id"))
    process.end(grace_s=0)
    assert not process.is_running()
    assert wait_until(lambda: not is_running(grandchild), "the grandchild to end")


def test_a_killed_process_leaves_no_shared_memory(tmp_path):
    script = (
        "import time; from multiprocessing.shared_memory import SharedMemory;"
        "memory = SharedMemory(create=True, size=1); print(memory.name); time.sleep(600)"
    )
    process = LoggedProcess([sys.executable, "-c", script], tmp_path / "log", os.environ)
    memory = f"/dev/shm/{wait_until(process.read_log, 'the name').strip()}"
    assert os.path.exists(memory)
    process.end(grace_s=0)
    assert not os.path.exists(memory)


@pytest.mark.parametrize("kind", [Engine, Server])
def test_a_death_at_start_is_reported_with_the_log(kind, tmp_path):
    with pytest.raises(ProcessError, match="Fatal Python error"):
        kind("model", log=tmp_path / "log", env={"PYTHONHOME": str(tmp_path)})


@pytest.mark.slow
@pytest.mark.fake_npu
def test_a_collective_sees_queued_work_and_listens_on_loopback_only(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = (
        "import time, torch, torch.distributed as dist;"
        f"dist.init_process_group('hccl', 'tcp://127.0.0.1:{port}', world_size=1, rank=0);"
        "x, y = torch.zeros(2, 1, device='npu'); x.fill_(3); dist.all_gather([y], x);"
        "print('gathered', y.item()); time.sleep(600)"
    )
    process = LoggedProcess([sys.executable, "-c", script], tmp_path / "log", os.environ)
    try:
        wait_until(lambda: "gathered" in process.read_log() or not process.is_running(), "a result")
        assert "gathered 3.0" in process.read_log()
        sockets = psutil.Process(process.pid).net_connections()
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    finally:
        process.end(grace_s=0)


@pytest.mark.slow
@pytest.mark.fake_npu
def test_each_tcp_store_that_asks_for_any_port_gets_its_own():
    """A data-parallel server makes two. On one socket, either could take the other's clients."""
    from vllm.distributed.utils import create_tcp_store

    options = {"is_master": True, "wait_for_workers": False}
    first, second = (create_tcp_store("127.0.0.1", 0, **options) for _ in range(2))
    assert first.port != second.port
