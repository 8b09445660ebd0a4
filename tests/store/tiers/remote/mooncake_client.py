"""The checks of a purge of Mooncake, as a program that takes the master's URL."""

import sys

from lmcache_ascend.protocol.messages import Purge
from lmcache_ascend.store.tiers import Owners
from lmcache_ascend.store.tiers.purge import open_and_survey
from lmcache_ascend.store.tiers.remote.keys import mooncake_key
from tests.store.tiers.remote.hosts import check_command, check_expired_copies_are_replaced
from tests.store.tiers.remote.objects import (
    INTACT,
    MIB,
    OWNER,
    make_tier,
    names,
    objects,
    read,
    reason,
)
from tests.store.tiers.remote.purging import check_purges


def main(url):
    command, tier, items = make_tier(url), make_tier(url), objects(2)
    assert open_and_survey(command, Purge(is_remote=True)).problem is None
    tier.open()
    client = tier._connection._client
    keys = [mooncake_key(name) for name in (OWNER + bytes(32), bytes(32))]
    foreign = [wrong for key in keys for wrong in (f"x{key}", f"{key}0")]
    assert [client.put(key, b"theirs") for key in foreign] == [0] * 4
    check_purges(tier, many=20, can_list=False)
    assert client.batch_is_exist(foreign) == [1] * 4

    tier.write(items)
    assert "leave out --dry-run" in reason(command, "purge", Owners(), True)
    assert "give --model the digest" in reason(command, "purge", Owners(frozenset()), False)
    assert read(tier, items) == [INTACT] * 2  # which leases them
    assert command.purge(Owners(), False).objects == 4

    borrowing = url.replace(f"global_segment_size={64 * MIB}", "global_segment_size=0")
    check_command(tier, borrowing)
    check_expired_copies_are_replaced(tier, borrowing)

    for item in (items := objects(24, 4 * MIB)):
        tier.write([item])
    assert sum(tier.has(names(items))) < 17  # the 64 MiB that `tier` lends, and none from `command`


if __name__ == "__main__":
    main(sys.argv[1])
