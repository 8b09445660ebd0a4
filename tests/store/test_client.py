"""The client and the address, against a socket on which the test plays the store."""

import contextlib
import os
import socket
import subprocess
import sys
import threading

import pytest

from lmcache_ascend.client import store_client as client_module
from lmcache_ascend.client.address import Address
from lmcache_ascend.client.store_client import StoreClient, store_identity
from lmcache_ascend.config import Settings
from lmcache_ascend.protocol import wire
from lmcache_ascend.protocol.messages import (
    CancelLease,
    Hello,
    Lookup,
    Lost,
    NewObject,
    NoOffset,
    ReleaseLease,
    Reserve,
    Reserved,
    Share,
    Welcome,
)
from lmcache_ascend.testing.store import PATIENCE_SECONDS, wait_until
from tests.store.peers import prompt


class Script:
    def __init__(self, settings):
        address = Address.of(settings)
        address.create()
        self.listener = address.listen()
        self.listener.settimeout(PATIENCE_SECONDS)
        self.client = StoreClient(settings, Hello("engine", "model"), workers=4)
        self.line = None

    def accept(self, generation=1):
        self.line, _ = self.listener.accept()
        self.line.settimeout(PATIENCE_SECONDS)
        self.reader = wire.FrameReader(wire.MAX_REQUEST_BYTES)
        (hello,) = self.read_until(Hello)
        with open(os.devnull) as pool:
            socket.send_fds(self.line, [wire.frame(Welcome(generation, 0, False))], [pool.fileno()])
        return hello

    def read_until(self, kind):
        messages = []
        while not (messages and isinstance(messages[-1], kind)):
            messages += self.reader.feed(self.line.recv(1 << 20))
        return messages

    def receive_until(self, kind):
        messages = []

        def has_come():
            messages.extend(self.client.receive(0.1))
            return messages and isinstance(messages[-1], kind)

        wait_until(has_come, kind.__name__)
        if kind is Welcome:
            os.close(messages[-1].pool_fd)
        return messages

    def close(self):
        self.client.close()
        self.listener.close()
        if self.line:
            self.line.close()


@pytest.fixture
def script(tmp_path):
    settings = Settings(store_dir=str(tmp_path / ("long" * 30)), max_local_cpu_size=0.5)
    with contextlib.closing(Script(settings)) as script:
        yield script


def test_nothing_is_sent_until_the_caller_has_the_welcome(script):
    assert script.accept().pool_bytes == 2 << 30
    script.client.send(CancelLease(1))
    script.receive_until(Welcome)
    script.client.send(ReleaseLease(2))
    assert script.read_until(ReleaseLease) == [ReleaseLease(2)]


def test_answers_come_before_the_loss_and_a_welcome_after_it(script):
    script.accept()
    script.receive_until(Welcome)
    script.line.sendall(wire.frame(Share(0, 1)) + b"\x09\x00")
    script.line.close()
    script.accept(generation=2)
    turn, lost, welcome = script.receive_until(Welcome)
    assert (turn, type(lost), welcome.generation) == (Share(0, 1), Lost, 2)
    script.line.sendall(wire.frame(Share(1, 2)))
    assert script.receive_until(Share) == [Share(1, 2)]


def test_the_pool_of_a_store_that_died_unheard_is_let_go(script):
    script.accept()
    script.line.close()
    script.accept(generation=2)
    assert [type(message) for message in script.receive_until(Welcome)] == [Lost, Welcome]


def test_a_stopped_store_never_blocks_a_sender_and_loses_no_release(script, monkeypatch):
    monkeypatch.setattr(client_module, "_MAX_UNSENT_BYTES", 1 << 20)
    script.accept()
    script.receive_until(Welcome)
    keys = prompt("a", 1) * 3000
    for lease in range(50):
        script.client.send(Lookup(lease, (0,), 0, keys, 0))
        script.client.send(ReleaseLease(lease))
    script.client.send(Reserve(7, [NewObject(keys[0], 0, 0)]))
    script.client.send(CancelLease(0))
    assert script.client.receive() == [Reserved(7, [NoOffset.NO_ROOM])]
    messages = script.read_until(CancelLease)
    assert [m.lease for m in messages if isinstance(m, ReleaseLease)] == list(range(50))
    assert 10 <= sum(isinstance(message, Lookup) for message in messages) < 50


def test_wake_ends_the_current_or_the_next_wait(script):
    script.client.wake()
    assert script.client.receive(10_000) == []
    threading.Timer(0.01, script.client.wake).start()
    assert script.client.receive(10_000) == []


def test_close_is_repeatable_and_ends_the_connection(script):
    script.accept()
    script.receive_until(Welcome)
    for _ in range(2):
        script.client.close()
    script.client.send(CancelLease(1))
    assert (script.line.recv(1), script.client.receive()) == (b"", [])


def test_a_forked_child_holds_no_copy_of_the_connection(script):
    script.accept()
    script.receive_until(Welcome)
    path = f"/proc/self/fd/{script.client._socket.fileno()}"
    ours = os.readlink(path)
    if (pid := os.fork()) == 0:
        os._exit(os.path.lexists(path) and os.readlink(path) == ours)
    assert os.waitpid(pid, 0)[1] == 0
    script.client.send(CancelLease(1))
    assert script.read_until(CancelLease) == [CancelLease(1)]


def test_a_directory_that_cannot_be_made_is_reported(tmp_path):
    (tmp_path / "file").touch()
    settings = Settings(store_dir=str(tmp_path / "file"))
    with contextlib.closing(StoreClient(settings, Hello("engine", "model"), 1)) as client:
        (lost,) = client.receive(PATIENCE_SECONDS)
    assert "Not a directory" in lost.reason


def test_identity_follows_the_directory_and_not_its_path(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    first, same, other = (
        store_identity(Settings(store_dir=str(folder), store=name))
        for folder, name in [(tmp_path, "a"), (tmp_path / "link", "a"), (tmp_path, "b")]
    )
    assert first == same != other


def test_a_directory_that_others_can_write_is_not_used(tmp_path):
    (tmp_path / "default").mkdir()
    (tmp_path / "default").chmod(0o777)
    address = Address.of(Settings(store_dir=str(tmp_path)))
    address.create()
    assert address.directory.stat().st_mode & 0o777 == 0o700 and "beside it" in address.note


def test_the_client_imports_nothing_heavy():
    code = "import sys, lmcache_ascend.client.store_client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "lmcache", "numpy", "vllm"} & set(modules)
