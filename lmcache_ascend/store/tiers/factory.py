"""Makes the lower tiers that the settings name."""

from lmcache_ascend.config import StoreSettings, hide_secrets
from lmcache_ascend.config.classes import TIERS
from lmcache_ascend.config.tiers import TierSpec, tier_specs
from lmcache_ascend.core.labels import Medium
from lmcache_ascend.store.tiers.base import Tier, TierCapabilities


def make_tiers(settings: StoreSettings) -> list[Tier]:
    """Fastest medium first, and none opened yet. Raises ValueError if a tier cannot be made."""
    tiers = [_make(spec) for spec in tier_specs(settings)]
    return sorted(tiers, key=lambda tier: list(Medium).index(tier.capabilities.medium))


def _make(spec: TierSpec) -> Tier:
    tier_class = TIERS.load(spec.type, Tier)
    try:
        tier: Tier = tier_class(**spec.arguments)
        _check_capabilities(tier)
    except Exception as error:
        cause = hide_secrets(str(error), spec.arguments)
        raise TIERS.error(spec.type, f"cannot be made ({cause})") from None
    tier.spec = spec
    return tier


def _check_capabilities(tier: Tier) -> None:
    can = getattr(tier, "capabilities", None)
    if not (isinstance(can, TierCapabilities) and isinstance(can.medium, Medium)):
        raise TypeError("it must state its `capabilities`, with a Medium")
    promised = {
        "read": can.can_read,
        "write": can.can_write,
        "delete": can.can_delete,
        "clear": can.can_clear,
        "purge": can.can_purge,
        "expire": can.can_expire,
    }
    for method, is_promised in promised.items():
        if is_promised and getattr(type(tier), method) is getattr(Tier, method):
            raise TypeError(f"its capabilities promise `{method}`, which it does not define")
