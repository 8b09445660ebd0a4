"""What an operator's `clear --remote` and `max_age` must do, whatever the server."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from lmcache_ascend.core.keys import owner_of
from lmcache_ascend.store.objects import ObjectSpec
from lmcache_ascend.store.tiers import Item
from lmcache_ascend.testing.remotes import SECRET
from lmcache_ascend.testing.store import PrivateStore
from tests.store.peers import OWNER, PAGE, LocalStore, connect, dense, prompt
from tests.store.tiers.remote.objects import settings_of

SALTS = "first-salt", "second-salt", "third-salt"
CHUNKS = 4


def name_of(key, owner):
    return owner + ObjectSpec.of(dense(), dense().groups[0]).object_name(key)


def clear(store, server, *options):
    """Runs the command. Gives its exit status, and the lines that are about the remote tier."""
    if isinstance(server, str):
        env = {"LMCACHE_REMOTE_URL": server}
    else:
        env = {"LMCACHE_ASCEND_L2_ADAPTERS": json.dumps([server])}
    command = [Path(sys.executable).with_name("lmcache-ascend"), "clear", *options]
    run = subprocess.run(command, env=os.environ | store.env | env, capture_output=True, text=True)
    output = run.stdout + run.stderr
    assert not any(secret in output for secret in (SECRET, *SALTS))
    lines = re.findall("^(?:Removed|Would remove|Could not|Left) .*", output, re.MULTILINE)
    return run.returncode, "\n".join(line for line in lines if "host memory" not in line)


def check_command(tier, server):
    """Clears a tenant through a store, then another with no store."""
    owners = {salt: owner_of(b"model", salt) for salt in SALTS}

    def left():
        names = [[name_of(key, owners[salt]) for key in prompt(salt, CHUNKS)] for salt in SALTS]
        return [sum(tier.has(each)) for each in names]

    def run(*options):
        status, said = clear(store, server, "--remote", *options)
        assert (status, said.partition(" objects")[0]) == (0, f"Removed {CHUNKS + 2}"), said

    with contextlib.closing(PrivateStore()) as store:
        settings = store.settings(**settings_of(server), tier_timeout=30.0)
        with contextlib.closing(connect(settings)) as rank:
            rank.attach(dense())
            for salt in SALTS:
                rank.owner = owners[salt]
                rank.save(prompt(salt, CHUNKS))  # with two markers
            rank.usage()
            store.wait_until_idle()
            run("--salt", SALTS[0])
            assert left() == [0, CHUNKS, CHUNKS]
            rank.owner = owners[SALTS[0]]
            assert rank.hit(prompt(SALTS[0], CHUNKS))[0] == 0
            assert store.wait_until_idle().tiers[-1].problem is None

    with contextlib.closing(PrivateStore()) as store:
        run("--salt", SALTS[1])
        assert left() == [0, 0, CHUNKS]


def check_expired_copies_are_replaced(tier, server):
    """The old copies have other bytes, so a hit that checks its bytes has the new ones."""
    keys = prompt("expired", CHUNKS)
    tier.write([Item(name_of(key, OWNER), memoryview(bytes(PAGE)), computed_at=1) for key in keys])
    settings = settings_of(server) | {"max_age": 3600.0, "tier_timeout": 30.0}
    for expected in (0, "expired"), (CHUNKS, None):
        with contextlib.closing(LocalStore(**settings)) as store:
            store.settle()
            rank = store.rank()
            assert rank.hit(keys, request=1) == expected
            store.settle()  # a save skips the objects that are still being read
            rank.save(keys, request=1)
            store.settle()
