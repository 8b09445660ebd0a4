"""Where an object is in a remote tier. Hosts of other releases look there, so keys never change."""

import re
from collections.abc import Callable

from lmcache_ascend.core.keys import MODEL_BYTES, TENANT_BYTES
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.store.tiers.format import NAMESPACE_1, NAMESPACE_2, NameParts

_MODEL, _TENANT, _DIGEST = (f"[0-9a-f]{{{2 * size}}}" for size in (MODEL_BYTES, TENANT_BYTES, 32))
_ANY_KEY = re.compile(
    f"(?:{NAMESPACE_1}|{NAMESPACE_2}(?:/|-SEP-)({_MODEL})(?:/|-SEP-)({_TENANT}))@(?:.*@)?({_DIGEST})"
)


def split(name: bytes) -> tuple[str, str]:
    """The start that all keys of the object's owner share, and the object's digest in hex."""
    model, tenant, digest = NameParts.of(name)
    return f"{NAMESPACE_2}/{model}/{tenant}" if model else NAMESPACE_1, digest


def server_key(name: bytes) -> str:
    """In Valkey and S3. The zeros are a rank and a group, as LMCache's adapters write them."""
    owner, digest = split(name)
    return f"{owner}@00000000@0@{digest}"


def mooncake_key(name: bytes) -> str:
    return "@".join(split(name))


def file_name(name: bytes) -> str:
    """As LMCache's `fs` and `fs_native` adapters write it."""
    owner, digest = split(name)
    return f"{owner.replace('/', '-SEP-')}@0x00000000@0@{digest}.data"


def name_in(key: str, key_of: Callable[[bytes], str]) -> bytes | None:
    """The name for which `key_of` gives exactly this key. None for a key that is not ours."""
    if not (found := _ANY_KEY.match(key)):
        return None
    name = bytes.fromhex("".join(found.groups("")))
    return name if key_of(name) == key else None


def mooncake_pattern(owners: Owners, kept: bytes) -> str:
    """A regular expression for these owners' keys, other than the key of the name `kept`."""
    models = _MODEL if owners.models is None else "|".join(model.hex() for model in owners.models)
    tenant = _TENANT if owners.tenant is None else owners.tenant.hex()
    ownerless = f"|{NAMESPACE_1}" if owners.is_everyone else ""
    return f"^(?!{mooncake_key(kept)})({NAMESPACE_2}/({models})/{tenant}{ownerless})@{_DIGEST}$"
