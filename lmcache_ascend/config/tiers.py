"""From the settings to the lower tiers that they ask for.

An engine needs to know where its tiers are, so that it can tell a store where its KV may go.
A store makes the tiers themselves from the same specs.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from lmcache_ascend.config.classes import TIERS
from lmcache_ascend.config.remote_url import BadOption, Spec, normalise, translate
from lmcache_ascend.config.secrets import hide_secrets
from lmcache_ascend.config.settings import StoreSettings
from lmcache_ascend.config.values import Gib

# Engines and stores of different releases compare places, so the form of a place must not change.
_DISK_FOLDER = "lmcache-ascend-v1"
_PLACE_KEYS = (
    *("startup_nodes", "s3_endpoint", "s3_path", "master_server_addr", "base_path"),
    *("host", "port", "database_id", "tenant_id"),
)
_CREDENTIALS = ("password", "secret", "token", "access_key", "api_key", "secret_key")
_MIN_REMOTE_SECONDS = 8.0  # under the time after which the store calls a tier hung


@dataclass(frozen=True)
class TierSpec:
    type: str  # a name, or a class's module path
    arguments: Mapping[str, Any] = field(repr=False)  # of the class. They may hold secrets
    place: str  # where the tier is, with no secret. Equal places are the same tier
    description: str  # for the log, with no secret
    stripe: str | None = None  # tiers of one stripe share a copy. Any other has its own
    wants_compression: bool = False


def tier_specs(settings: StoreSettings) -> list[TierSpec]:
    """In the order of the settings. Raises ValueError if an entry of `tiers` is wrong."""
    specs = []
    if settings.local_disk and settings.max_local_disk_size > 0:
        specs += _disks(settings.local_disk, settings)
    if settings.remote_url:
        specs.append(_remote(translate(settings.remote_url, settings.extra_config)[0], settings))
    specs += (_remote(adapter, settings) for adapter in settings.l2_adapters)
    specs += (_from_entry(entry, settings) for entry in settings.tiers)
    return [replace(spec, wants_compression=settings.compression) for spec in specs]


def is_described(place: str, descriptions: Sequence[str]) -> bool:
    """Whether a `TierSpec.description` means this place. The first release sends no places."""
    disk = f" of disk in {os.path.dirname(place)}"
    return any(text.endswith(disk) or f"{place}/".startswith(f"{text}/") for text in descriptions)


def _from_entry(entry: Mapping[str, Any], settings: StoreSettings) -> TierSpec:
    options = dict(entry)
    choice = options.pop("type")
    TIERS.path_of(choice)
    if choice == "disk":
        match options:
            case {"path": str(path), "size_gib": size, **others} if not others:
                with contextlib.suppress(ValueError):
                    if size_gib := TypeAdapter(Gib).validate_python(size):
                        return _disk(path, size_gib, settings)
        raise ValueError('tiers: a disk takes a "path" and a "size_gib" above 0, and nothing else')
    if choice == "remote":
        try:
            return _remote(translate(normalise(str(options.pop("url"))), options)[0], settings)
        except (KeyError, ValueError):
            raise ValueError('tiers: a remote takes a "url", in the form of remote_url') from None
        except BadOption as error:
            raise ValueError(f"tiers: in a remote, {error}") from None
    # Any option of a user's class but a credential may say where the tier is. The hash is a slow
    # one, since the place is logged and a URL among them may hold a password.
    locating = {key: value for key, value in options.items() if not key.endswith(_CREDENTIALS)}
    text = json.dumps(locating, sort_keys=True).encode()
    digest = hashlib.pbkdf2_hmac("sha256", text, choice.encode(), 100_000, dklen=4)
    place = f"{choice} #{digest.hex()}" if options else choice
    return TierSpec(choice, options, place, place)


def _disks(directories: str, settings: StoreSettings) -> list[TierSpec]:
    """Each directory is a tier with an equal share of the size, so that each can fail alone."""
    paths = list(dict.fromkeys(map(os.path.abspath, directories.split(","))))
    stripe = "local_disk" if len(paths) > 1 else None
    size_gib = settings.max_local_disk_size / len(paths)
    return [_disk(path, size_gib, settings, stripe) for path in paths]


def _disk(
    directory: str, size_gib: float, settings: StoreSettings, stripe: str | None = None
) -> TierSpec:
    directory = os.path.abspath(directory)
    quota = {"tenant_quota": settings.tenant_quota} if settings.tenant_quota else {}
    return TierSpec(
        "disk",
        {"directory": directory, "limit_bytes": int(size_gib * 2**30), **quota},
        place=os.path.join(directory, _DISK_FOLDER),
        description=f"{size_gib:g} GiB of disk in {directory}",
        stripe=stripe,
    )


def _remote(spec: Spec, settings: StoreSettings) -> TierSpec:
    server = "/".join(str(spec[key]) for key in _PLACE_KEYS if spec.get(key))
    place = hide_secrets(f"{spec.get('type')} at {server}" if server else str(spec.get("type")))
    # A call gets longer than a lookup waits, since saves and late reads are still of use.
    seconds = max(_MIN_REMOTE_SECONDS, 2 * settings.tier_timeout)
    return TierSpec("remote", {"server": spec, "seconds": seconds}, place, place)
