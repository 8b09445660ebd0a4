"""The store as a process, and its commands."""

import contextlib
import json
import os
import resource
import signal
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lmcache_ascend.client import admin
from lmcache_ascend.client.address import Address
from lmcache_ascend.client.store_client import StoreClient, store_identity
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import (
    AskStatus,
    Commit,
    Hello,
    LookupReply,
    Lost,
    NewObject,
    Reserve,
)
from lmcache_ascend.store.process import service
from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.remotes import SECRET, skip_outside_ci
from lmcache_ascend.testing.store import PATIENCE_SECONDS, is_running, wait_until
from tests.store.peers import Peer, dense, prompt

pytestmark = pytest.mark.slow

A, B = prompt("a", 8), prompt("b", 8)
WANTED = [NewObject(key, 0, 0) for key in B]
ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-c", "import sys, lmcache_ascend.cli.main as m; sys.exit(m.main())"]
ENGINE = """
import os, time
from lmcache_ascend.config import load_settings
from lmcache_ascend.client.store_client import store_identity
from tests.store.peers import connect, dense, prompt
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
secret = open(os.devnull)
os.dup2(secret.fileno(), 77)
rank = connect(load_settings(), engine="child").attach(dense())
rank.save(prompt("a", 8))
rank.lease(prompt("a", 8))
rank.reserve(prompt("b", 8))
print("identity", store_identity(load_settings()), flush=True)
time.sleep(1000)
"""


@pytest.fixture
def spawn(private_store, tmp_path):
    processes = []

    def start(*command, **env):
        env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
        processes.append(LoggedProcess(command, tmp_path / f"{len(processes)}.log", env))
        return processes[-1]

    yield start
    for process in processes:
        process.end(grace_s=0)


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


def namespaces():
    unshare = ["unshare", "--map-current-user", "--keep-caps", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        skip_outside_ci("this kernel gives no namespaces to this user")
    return unshare


def wait_for_line(process, words):
    def has_come():
        assert process.is_running(), process.read_log()
        return words in process.read_log()

    wait_until(has_come, words)


def test_the_store_is_detached_from_the_engine_that_started_it(private_store, spawn, join, valkey):
    engine = spawn(sys.executable, "-c", ENGINE, LMCACHE_REMOTE_URL=valkey.url)
    wait_for_line(engine, "identity")
    rank, pid = join().attach(dense()), private_store.status().pid
    process = Path(f"/proc/{pid}")
    assert f"PPid:\t{engine.pid}\n" not in (process / "status").read_text()
    assert os.getsid(pid) != os.getsid(engine.pid)
    assert os.sched_getaffinity(pid) >= os.sched_getaffinity(0)
    assert not (process / "fd/77").exists() or os.readlink(process / "fd/77") != os.devnull
    assert "torch_npu" not in (process / "maps").read_text()
    shown = (process / "cmdline").read_text(), private_store.read_log(), run("status").stdout
    assert "valkey at" in shown[2] and SECRET not in "".join(shown)

    engine.end(grace_s=0)
    assert private_store.wait_until_idle().pid == pid
    assert (rank.hit(A), rank.hit(B)) == ((8, None), (0, "never_seen"))


def test_one_store_serves_many_engines_and_outlasts_a_pause_and_bad_clients(private_store):
    settings = private_store.settings()
    with contextlib.ExitStack() as stack:
        older = Address(Address.of(settings).directory, version=0)
        older.create()
        stack.enter_context(older.listen())
        clients = [StoreClient(settings, Hello(str(n), "model"), workers=2) for n in range(6)]
        peers = [stack.enter_context(contextlib.closing(Peer(client))) for client in clients]
        assert len({peer.welcome.generation for peer in peers}) == 1
        assert peers[0].welcome.pool_bytes == 2 * 2**27
        assert "runs beside it" in peers[0].welcome.notes[0]
        for number in range(3):  # LMCache would log each allocation that it refuses
            peers[1].attach(dense(size=(100 + number) << 20)).send(Reserve(number, WANTED))
            peers[1].send(Commit(number, True))
        peers[1].usage()
        assert [line.split()[2] for line in private_store.read_log().splitlines()] == [
            "WARNING",
            "INFO",
        ]

        rank, pid = peers[0].attach(dense()), private_store.status().pid
        rank.save(A)
        os.kill(pid, signal.SIGSTOP)
        try:
            rank.ask(A)
            with pytest.raises(TimeoutError, match="starting, stopped or stuck"):
                admin.read_status(settings, timeout=0.5)
            assert rank.channel.receive(0.5) == []
        finally:
            os.kill(pid, signal.SIGCONT)
        assert rank.expect(LookupReply).end_chunk == 8

        for garbage in struct.pack("<I", 2**31), struct.pack("<I", 3) + b"\xc1\xc1\xc1":
            with Address.of(settings).connect() as stranger:
                stranger.settimeout(PATIENCE_SECONDS)
                stranger.sendall(garbage)
                assert b"refused a message" in stranger.makefile("rb").read()
        assert rank.hit(A + prompt("long", 1) * 100_000) == (8, "never_seen")
        assert private_store.status().pid == pid


def test_after_kill_9_loads_finish_and_the_next_store_is_warm(private_store, join, tmp_path):
    settings = private_store.settings(local_disk=str(tmp_path), max_local_disk_size=1.0)
    identity, rank = store_identity(settings), join(settings).attach(dense())
    rank.save(A)
    found, generation = rank.lease(A), rank.welcome.generation
    private_store.wait_for(lambda status: not status.tier_jobs)
    private_store.kill()
    rank.expect(Lost)
    rank.verify(found, A)
    rank.rejoin()
    assert rank.welcome.generation != generation and store_identity(settings) == identity
    assert rank.hit(A) == (0, "ranks_not_ready")
    assert rank.attach(dense()).load(A).tiers == ["disk"] * 8

    record = json.loads(run("status", "--json").stdout)
    assert [tier["name"] for tier in record["tiers"]] == ["memory", "disk"]
    assert record["engines"][0]["layouts"] == ["layout dense"]
    assert run("clear").returncode == 0
    assert rank.hit(A)[0] == 0 and not list(tmp_path.rglob("*.kv"))


def test_the_foreground_store_takes_over_outlives_engines_and_finishes_its_writes(
    private_store, spawn, join, tmp_path
):
    settings = private_store.settings(local_disk=str(tmp_path / "disk"), max_local_disk_size=1.0)
    rank = join(settings)
    disk = {"LMCACHE_LOCAL_DISK": str(tmp_path / "disk"), "LMCACHE_MAX_LOCAL_DISK_SIZE": "1"}
    store = spawn(*COMMAND, "store", "--workers", "2", **disk)
    rank.expect(Lost)
    rank.rejoin()
    assert (private_store.status().pid, rank.welcome.pool_bytes) == (store.pid, 2 * 2**27)
    second = run("store")
    assert second.returncode == 1 and f"process {store.pid} runs the store" in second.stderr

    rank.attach(dense()).save(A)
    rank.close()
    private_store.wait_for(lambda status: not status.engines)
    rank = join(settings).attach(dense(size=1 << 20))
    rank.save(prompt("large", 100))
    rank.usage()
    rank.close()
    store.terminate()
    wait_until(lambda: not is_running(store.pid), "the store to stop", 30)
    assert len(list(tmp_path.rglob("*.kv"))) == 108
    assert "the store has stopped" in store.read_log()


def test_the_foreground_store_sizes_an_auto_pool_from_the_host(private_store, spawn, join):
    store = spawn(*COMMAND, "store", LMCACHE_MAX_LOCAL_CPU_SIZE="auto")
    assert private_store.status().pid == store.pid
    rank = join(private_store.settings(max_local_cpu_size="auto")).attach(dense())
    rank.save(A)
    rank.usage()
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 2**27 < rank.welcome.pool_bytes < host_bytes / 2
    assert private_store.status().objects == len(A)
    assert "GiB under the policy auto" in store.read_log()


def test_containers_share_a_store_by_mounting_its_directory(private_store, spawn, join, tmp_path):
    unshare = namespaces()

    def container(name, *command):
        (inside := tmp_path / name).mkdir()
        script = 'mount --bind "$0" "$LMCACHE_ASCEND_STORE_DIR" && '
        script += 'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"'
        shell = "sh", "-c", script, str(private_store.directory)
        return spawn(*unshare, *shell, *command, LMCACHE_ASCEND_STORE_DIR=str(inside))

    wait_for_line(container("store", *COMMAND, "store"), "the store is ready")
    engine = container("engine", sys.executable, "-c", ENGINE)
    wait_for_line(engine, f"identity {store_identity(private_store.settings())}")
    assert private_store.status().pid == 1
    engine.end(grace_s=0)
    private_store.wait_until_idle()
    with contextlib.closing(join().attach(dense())) as rank:
        assert rank.hit(A) == (8, None)


def open_files(pid, limits=None):
    """Gets or sets a process's limits. conda's Python has no `resource.prlimit`."""
    return psutil.Process(pid).rlimit(resource.RLIMIT_NOFILE, limits)


SMALL_DISK = """
import subprocess, sys
from tests.store.peers import LocalStore, prompt

def start():
    store = LocalStore(local_disk=sys.argv[1], max_local_disk_size=1.0, tier_timeout=60.0)
    store.settle()
    return store, store.rank()

subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100k", "none", sys.argv[1]], check=True)
store, rank = start()
rank.save(prompt("a", 20))
assert store.settle().counts["unwritten_objects"] == 8
assert rank.hit(prompt("a", 20)) == (20, None)
store.settle()
rank.save(prompt("b", 4))
assert store.settle().tiers[1].problem is None
store.close()
subprocess.run(["mount", "-o", "remount,bind,ro", sys.argv[1]], check=True)
store, rank = start()
assert "Read-only file system" in store.settle().tiers[1].problem
assert rank.load(prompt("a", 20)).tiers == ["disk"] * 8
assert rank.load(prompt("b", 4)).tiers == ["disk"] * 4
store.close()
"""


def test_a_disk_that_is_really_full_or_read_only_keeps_serving(tmp_path):
    command = [*namespaces(), sys.executable, "-c", SMALL_DISK, str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("not writing to the disk tier") == 1


def test_a_store_with_no_descriptors_left_sleeps_says_why_and_recovers(private_store, join):
    rank, pid = join().attach(dense()), private_store.status().pid
    rank.save(A)

    def sleeps():
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])

    limits = open_files(pid)
    open_files(pid, (3, limits[1]))
    with Address.of(private_store.settings()).connect() as waiting:
        waiting.sendall(wire.frame(AskStatus()))
        wait_until(lambda: "Too many open files" in private_store.read_log(), "the warning")
        before = sleeps()
        wait_until(lambda: sleeps() >= before + 5, "the store to sleep between its attempts")
        rank.save(B)
        assert (rank.hit(A), rank.hit(B)) == ((8, None), (8, None))
        assert private_store.read_log().count("raise its limit of 3 open files") == 1

        open_files(pid, limits)
        waiting.settimeout(PATIENCE_SECONDS)
        (status,) = wire.FrameReader(wire.MAX_ANSWER_BYTES).feed(waiting.recv(wire.READ_BYTES))
    assert status.pid == pid


def test_a_wrong_lmcache_is_reported_with_its_cure(private_store, tmp_path, monkeypatch):
    (tmp_path / "lmcache-0.1.dist-info").mkdir()
    (tmp_path / "lmcache-0.1.dist-info/METADATA").write_text("Name: lmcache\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    client = StoreClient(private_store.settings(), Hello("engine", "model"), 1)
    with contextlib.closing(client):
        (lost,) = client.receive(PATIENCE_SECONDS)
        assert "lmcache 0.1 is installed" in lost.reason
        assert "pip install --no-deps lmcache==" in lost.reason
        monkeypatch.setattr(sys, "path", sys.path[1:])
        Peer(client).close()


def test_commands_say_when_there_is_no_store_and_start_none(private_store):
    for command in "status", "clear":
        result = run(command)
        assert result.returncode == 1 and "no store runs in" in result.stderr
    assert json.loads(run("status", "--json").stdout)["running"] is False


def test_a_store_can_tell_that_the_one_before_it_still_holds_its_pool(private_store, join):
    address = Address.of(private_store.settings())
    address.create()
    assert not service._follows_a_leaving_store(address, wait_seconds=0)
    join()  # a store starts although this process has a share of the lock
    assert service._follows_a_leaving_store(address, wait_seconds=0)
