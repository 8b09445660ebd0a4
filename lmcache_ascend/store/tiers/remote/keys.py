"""Where an object is in a remote tier. Hosts of other releases look there, so keys never change."""

from lmcache_ascend.store.tiers.format import NAMESPACE_1, NAMESPACE_2, NameParts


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
