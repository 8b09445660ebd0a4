"""A purge of the lower tiers, as blocking calls: for a store's threads, or when no store runs.

    find_models in each tier -> owners_of -> purge_tier for each

Users know a model by its served name, and tiers by its digest. Trailers have both.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from lmcache_ascend.core.keys import MODEL_BYTES
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.protocol.messages import Purge, TierPurged
from lmcache_ascend.store.engines import printable
from lmcache_ascend.store.tiers.base import Tier
from lmcache_ascend.store.tiers.format import label_of

Model = tuple[bytes, str]  # a digest, and a name under which it has been served


class Survey(NamedTuple):
    models: set[Model]
    problem: str | None = None


def is_asked(tier: Tier, request: Purge) -> bool:
    return request.is_remote or not tier.capabilities.is_shared


def find_models(tier: Tier, request: Purge) -> Survey:
    if request.model is None or not (is_asked(tier, request) and tier.capabilities.can_purge):
        return Survey(set())
    try:
        return Survey(set(tier.models()))
    except Exception as error:
        return Survey(set(), tier.explain(error))


def open_and_survey(tier: Tier, request: Purge) -> Survey:
    """For a tier that no store has opened."""
    try:
        if is_asked(tier, request) and tier.capabilities.can_purge:
            tier.open_to_purge()
    except Exception as error:
        return Survey(set(), tier.explain(error))
    return find_models(tier, request)


def names_of(request: Purge, models: Iterable[Model]) -> list[str]:
    return sorted({printable(name) for _, name in models}) if request.model else []


def owners_of(request: Purge, models: Iterable[Model]) -> Owners:
    if request.model is None:
        return request.owners
    names = request.model, label_of(request.model)
    digests = {digest for digest, name in models if name in names}
    with contextlib.suppress(ValueError):
        if len(given := bytes.fromhex(request.model)) == MODEL_BYTES:
            digests.add(given)
    return Owners(frozenset(digests), request.owners.tenant)


def purge_tier(tier: Tier, request: Purge, owners: Owners, problem: str | None) -> TierPurged:
    """`problem` is that of the tier's survey, after which some of the model may be left."""
    if not is_asked(tier, request):
        return left_alone(tier, None)
    if not tier.capabilities.can_purge:
        return left_alone(tier, "this kind of tier cannot find an owner's objects")
    try:
        removed = tier.purge(owners, request.is_dry_run)
    except Exception as error:
        return left_alone(tier, tier.explain(error))
    return TierPurged(tier.spec.place, *removed, tier.capabilities.is_shared, problem)


def left_alone(tier: Tier, problem: str | None) -> TierPurged:
    return TierPurged(tier.spec.place, is_shared=tier.capabilities.is_shared, problem=problem)
