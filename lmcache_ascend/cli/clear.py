"""`lmcache-ascend clear`: empties the live store, safely under load."""

import argparse
import sys
from collections.abc import Sequence

from lmcache_ascend.cli.status import no_store
from lmcache_ascend.client import admin
from lmcache_ascend.config import SettingsError, load_settings


def main(argv: Sequence[str]) -> int:
    argparse.ArgumentParser(
        prog="lmcache-ascend clear",
        description="Empty the live store's memory and disk. Loads that have begun still finish.",
    ).parse_args(argv)
    try:
        settings = load_settings()
        status = admin.clear(settings)
        if status is None:
            raise OSError(no_store(settings))
    except (SettingsError, OSError) as error:
        print(f"lmcache-ascend clear: {error}", file=sys.stderr)
        return 1
    is_complete = True
    for tier in status.tiers:
        # A store of an earlier release does not say. It empties the tiers that have a limit.
        can_clear = tier.limit_bytes is not None if tier.can_clear is None else tier.can_clear
        if not can_clear:
            print(
                f"Left {tier.place} as it is, since other hosts use it or it cannot be emptied. "
                "Hits may come from it."
            )
        elif tier.problem and tier.used_bytes != 0:
            print(f"Could not empty {tier.problem}", file=sys.stderr)
            is_complete = False
        else:
            print(f"Emptied {tier.place}.")
    return 0 if is_complete else 1
