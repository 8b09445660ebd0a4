"""`clear` and `status` as an operator runs them, with a store's own process and with none."""

import json
import os
import subprocess
import time

import pytest

from lmcache_ascend.client.address import Address
from lmcache_ascend.protocol.messages import Pin, Report
from lmcache_ascend.testing.store import is_running, wait_until
from tests.files import num_files
from tests.store.peers import dense, prompt
from tests.store.test_service import COMMAND

pytestmark = pytest.mark.slow

A, B, C = (prompt(name, 8) for name in "abc")
SALT = "a-secret-salt"


def run(*arguments, **env):
    result = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env=os.environ | env, input=""
    )
    result.text = " ".join((result.stdout + result.stderr).split())
    return result


@pytest.fixture
def with_disk(private_store, join, tmp_path):
    def connect(model="qwen", pid=4242, **settings):
        disk = {"local_disk": str(tmp_path), "max_local_disk_size": 1.0}
        settings = private_store.settings(**disk, **settings)
        return join(settings, engine=model, model=model, pid=pid).attach(dense())

    return connect


@pytest.fixture
def saved(private_store, with_disk):
    """The ranks of two models, which have saved three prompts of two tenants."""
    qwen, deepseek = with_disk("qwen"), with_disk("deepseek")
    qwen.of("bob", "qwen").save(B)
    qwen.of(SALT, "qwen").save(A)
    deepseek.of(SALT, "deepseek").save(C)
    qwen.usage(), deepseek.usage()
    private_store.wait_until_idle()
    return qwen, deepseek


def test_clear_removes_one_owner_and_says_what_it_could_not_reach(private_store, saved, tmp_path):
    qwen, deepseek = saved
    dry = run("clear", "--salt", SALT, "--dry-run")
    assert dry.text.count("Would remove 16 objects") == 2 and num_files(tmp_path) == 24

    done = run("clear", "--salt", SALT, "--model", "qwen")
    assert done.returncode == 0 and done.text.count("Removed 8 objects") == 2
    assert "/reset_prefix_cache" in done.text and "Other hosts" in done.text
    assert (qwen.hit(A)[0], qwen.of("bob", "qwen").hit(B)[0], deepseek.hit(C)[0]) == (0, 8, 8)

    assert "found are: deepseek, qwen" in run("clear", "--model", "Qwen3").text
    assert run("clear", "--salt", "").returncode == 2 and num_files(tmp_path) == 16

    files = [*tmp_path.rglob("*"), *private_store.directory.rglob("*")]
    assert not any(
        SALT in str(f) or (f.is_file() and SALT.encode() in f.read_bytes()) for f in files
    )


def test_clear_names_the_store_that_it_was_not_aimed_at(saved, tmp_path):
    done = run("clear", "--salt", SALT, "--store", "defualt", LMCACHE_LOCAL_DISK=str(tmp_path))
    assert "Run this command with --store default." in done.text


def test_clear_works_with_no_store_and_the_next_one_knows(
    private_store, saved, with_disk, tmp_path
):
    pid, before = private_store.status().pid, time.time_ns()
    for rank in saved:
        rank.close()
    wait_until(lambda: not is_running(pid), "the store to leave")
    disk = {"LMCACHE_LOCAL_DISK": str(tmp_path), "LMCACHE_CHUNK_SIZE": "not a number"}
    done = run("clear", "--model", "deepseek", **disk)
    assert done.returncode == 0 and "Removed 8 objects" in done.text, done.text
    assert run("clear", "--salt", SALT, **disk).returncode == 0 and num_files(tmp_path) == 8

    rank = with_disk().of(SALT, "qwen")
    rank.computed_at = before
    rank.save(A)
    assert (rank.hit(A)[0], rank.of("bob", "qwen").hit(B)[0]) == (0, 8)


def test_plain_clear_with_no_store_empties_the_disk(tmp_path, private_store, local):
    store = local(local_disk=str(tmp_path), max_local_disk_size=1.0)
    store.settle()
    store.rank().save(A)
    store.settle()
    assert run("clear", LMCACHE_LOCAL_DISK=str(tmp_path)).returncode == 0
    assert num_files(tmp_path) == 0


def test_expired_kv_leaves_an_idle_store(private_store, with_disk, tmp_path):
    rank = with_disk(max_age=3)
    private_store.wait_until_idle()
    rank.save(A)
    wait_until(lambda: num_files(tmp_path) == 8, "the writes")
    wait_until(lambda: num_files(tmp_path) == 0, "the sweep")  # which no message has prompted
    assert private_store.status().objects == 0 and rank.hit(A) == (0, "expired")


def test_a_pin_keeps_the_store_for_the_next_engine_and_shows_in_status(private_store, join):
    settings = private_store.settings(tenant_quota=0.5)
    rank, pid = join(settings).attach(dense(size=1 << 20)), private_store.status().pid
    rank.save(A)
    rank.send(Pin(b"name", rank.owner, A, 600))
    rank.of("alice").save(B)
    rank.close()
    private_store.wait_for(lambda status: not status.engines)
    time.sleep(0.5)  # a store with no pin leaves sooner

    rank = join(settings, model="qwen", pid=4242).attach(dense(size=1 << 20))
    for index in range(30):
        rank.save(prompt(index, 8))
    assert (private_store.status().pid, rank.hit(A)[0], rank.of("alice").hit(B)[0]) == (pid, 8, 8)

    rank.send(Report(1000, {"memory": 250}, {"never_seen": 750}, device_tokens=3000))
    rank.usage()
    elsewhere = {"LMCACHE_ASCEND_STORE": "other", "LMCACHE_MAX_LOCAL_CPU_SIZE": "a lot"}
    text = run("status", "--store", "default", **elsewhere).text
    assert "1 pins, for 8.0 MiB of at most 32.0 MiB" in text and "qwen, process 4242" in text
    assert "last 5 min: the device hit 75.0% of 4,000 tokens, and this cache 25.0%" in text
    assert "after their last use" in text
    assert "Try --store default" in run("status", **elsewhere).text
    by_path = run("status", "--json", "--store", str(Address.of(settings).directory), **elsewhere)
    assert json.loads(by_path.stdout)["recent"]["qwen"]["device_tokens"] == 3000


@pytest.mark.parametrize("options", [[], ["--salt", SALT]], ids=["everything", "a tenant"])
def test_a_store_that_stays_only_for_its_pins_finishes_the_clear_that_ends_them(
    private_store, with_disk, tmp_path, options
):
    rank, pid = with_disk().of(SALT), private_store.status().pid
    private_store.wait_until_idle()
    rank.save(prompt("long", 2000))
    rank.send(Pin(b"name", rank.owner, A, 600))
    rank.close()
    private_store.wait_for(lambda status: not (status.engines or status.tier_jobs))
    done = run("clear", *options)
    assert (done.returncode, num_files(tmp_path)) == (0, 0), done.text
    wait_until(lambda: not is_running(pid), "the store to leave")
