"""`lmcache-ascend clear`: removes all KV, or one tenant's or model's, safely under load."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from lmcache_ascend.cli import target, words
from lmcache_ascend.client import admin
from lmcache_ascend.client.address import Address
from lmcache_ascend.config import Settings
from lmcache_ascend.config.load import pick_tier_settings
from lmcache_ascend.core.keys import tenant_digest
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.protocol.messages import Purge, Purged, Status, TierPurged
from lmcache_ascend.store.cutoffs import Clears
from lmcache_ascend.store.process.environment import prepare_for_lmcache
from lmcache_ascend.store.tiers import purge
from lmcache_ascend.store.tiers.factory import make_tiers

_NPUS = (
    "The NPUs' own prefix caches, in which requests can still hit. To finish, restart each engine, "
    "or POST to its /reset_prefix_cache, which vLLM serves with VLLM_SERVER_DEV_MODE=1."
)
_OTHER_HOSTS = "Other hosts' memory and disks. Run this command on each of them."
_OTHER_STORE = (
    "This host's store {name}, which keeps what it has in memory, and writes that again to a disk "
    "that it shares. Run this command with --store {name}."
)
_OWNERLESS = (
    "Objects of format 1 in {place}, which name no owner. They go as they are evicted, or with "
    "a `clear{flag}` of everything."
)
_WRITES_BACK = (
    "{who} is of an earlier release, so a hit on an NPU would save this KV again. Restart the "
    "engines, and then run this command again."
)


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    tenant = None if options.salt is None else tenant_digest(options.salt)
    request = Purge(options.model, Owners(tenant=tenant), options.remote, options.dry_run)
    try:
        settings = target.settings_for(options.store)
        if (status := admin.read_status(settings)) is None:
            is_complete = _show(_purge_with_no_store(settings, request), request)
            status = admin.read_status(settings)  # one that has started since may have read some
        if status is not None:
            is_complete = _ask_store(settings, request, status)
    except (ValueError, ImportError, OSError) as error:
        print(f"lmcache-ascend clear: {error}", file=sys.stderr)
        return 1
    print("Out of reach:", *map(words.bullet, _out_of_reach(settings, status)), sep="\n")
    return 0 if is_complete else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend clear",
        description="Empty the store's memory and disk, or remove one tenant's or model's KV from "
        "them. Loads that have begun still finish. With no store running, it goes to the tiers "
        "that the settings name.",
    )
    parser.add_argument(
        "--salt", type=words.not_empty, help="only the KV of requests with this cache_salt"
    )
    parser.add_argument(
        "--model", type=words.not_empty, help="only the KV of the model served by this name"
    )
    parser.add_argument(
        "--remote", action="store_true", help="from remote tiers too, which other hosts share"
    )
    parser.add_argument("--dry-run", action="store_true", help="count, and remove nothing")
    target.add_option(parser)
    return parser


def _ask_store(settings: Settings, request: Purge, status: Status) -> bool:
    """Returns whether all that was asked for has been removed."""
    if request == Purge():
        if after := admin.clear(settings):
            return _show_emptied(after)
    elif status.pins is None:
        raise OSError(
            f"process {status.pid} is a store of an earlier release, which can only be emptied. "
            "Run `lmcache-ascend clear` with no option, or restart the store from this release"
        )
    elif purged := admin.purge(settings, request):
        return _show(purged, request)
    raise OSError("the store has stopped before it had finished. Run this command again")


def _purge_with_no_store(address_settings: Settings, request: Purge) -> Purged:
    address, settings = Address.of(address_settings), pick_tier_settings()
    if address.other_versions() or not settings.has_lower_tier:
        raise OSError(f"{target.no_store(address_settings)}. The settings name no disk to clear")
    if settings.l2_adapters and request.is_remote:
        prepare_for_lmcache()
    # A directory is cleared whatever its limit, and nothing is written that would need one.
    settings = dataclasses.replace(settings, max_local_disk_size=1.0)
    with ExitStack() as stack:
        tiers = [stack.enter_context(closing(tier)) for tier in make_tiers(settings)]
        surveys = {tier: purge.open_and_survey(tier, request) for tier in tiers}
        models = {model for survey in surveys.values() for model in survey.models}
        owners = purge.owners_of(request, models)
        if address.directory.is_dir() and not request.is_dry_run:  # an engine may still run
            Clears(address.file("clears")).add(owners, request.model, time.time_ns())
        results = [purge.purge_tier(tier, request, owners, surveys[tier].problem) for tier in tiers]
    print(f"No store runs in {address.directory}, so only the settings' tiers were reached.")
    return Purged(results, purge.names_of(request, models))


def _show(purged: Purged, request: Purge) -> bool:
    for tier in purged.tiers:
        if tier.objects is not None:
            verb = "Would remove" if request.is_dry_run else "Removed"
            size = "" if tier.nbytes is None else f" ({words.size(tier.nbytes)})"
            print(f"{verb} {tier.objects:,} objects{size} from {tier.place}.")
        elif tier.problem is None:
            print(f"Left {tier.place}, which other hosts use. Hits may come from it: add --remote.")
        if tier.problem:
            print(f"Could not clear {tier.place}: {tier.problem}", file=sys.stderr)
        if tier.objects is not None and _may_have_ownerless(tier, request):
            flag = " --remote" if tier.is_shared else ""
            print(f"Left: {_OWNERLESS.format(place=tier.place, flag=flag)}")
    if request.model and not any(tier.objects for tier in purged.tiers):
        print(f"The served names that were found are: {', '.join(purged.models) or 'none'}.")
    return not any(tier.problem for tier in purged.tiers)


def _may_have_ownerless(tier: TierPurged, request: Purge) -> bool:
    is_selective = request.model is not None or not request.owners.is_everyone
    return is_selective and tier.has_ownerless is not False


def _show_emptied(status: Status) -> bool:
    is_complete = True
    for tier in status.tiers:
        # A store of an earlier release does not say. It empties the tiers that have a limit.
        can_clear = tier.limit_bytes is not None if tier.can_clear is None else tier.can_clear
        if not can_clear:
            print(
                f"Left {tier.place} as it is, since other hosts use it or it cannot be emptied. "
                "Hits may come from it. --remote empties a tier that other hosts use."
            )
        elif tier.problem and tier.used_bytes != 0:
            print(f"Could not empty {tier.problem}", file=sys.stderr)
            is_complete = False
        else:
            print(f"Emptied {tier.place}.")
    return is_complete


def _out_of_reach(settings: Settings, status: Status | None) -> Iterator[str]:
    yield from (_OTHER_STORE.format(name=name) for name in target.other_stores(settings))
    yield from (_NPUS, _OTHER_HOSTS)
    if status and status.pins is None:
        yield _WRITES_BACK.format(who="The store")
    elif status:
        earlier = (engine for engine in status.engines if engine.pid is None and engine.ranks)
        yield from (_WRITES_BACK.format(who=f"The engine of {each.model}") for each in earlier)
