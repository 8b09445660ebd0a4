"""Eviction policies: what leaves host memory first. The setting `eviction_policy` chooses one."""

from lmcache_ascend.config.classes import POLICIES
from lmcache_ascend.store.objects import Node
from lmcache_ascend.store.policy.base import EvictionPolicy

__all__ = ["EvictionPolicy", "Node", "make_policy"]


def make_policy(choice: str, pool_bytes: int) -> EvictionPolicy:
    """Takes a name or a class's module path. Raises ValueError if that gives no policy."""
    policy_class = POLICIES.load(choice, EvictionPolicy)
    try:
        return policy_class(pool_bytes)
    except Exception as error:
        raise POLICIES.error(choice, f"cannot be made ({error})") from error
