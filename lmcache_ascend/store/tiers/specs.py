"""From the settings to the lower tiers that they ask for. Light to import."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from lmcache_ascend.config import Settings

if TYPE_CHECKING:
    from lmcache_ascend.store.tiers.tier import Backend

Spec = Mapping[str, Any]

_SECRET_KEY = re.compile("pass|secret|token|credential|access_key|api_key", re.IGNORECASE)
_PLACE_KEYS = ("startup_nodes", "s3_endpoint", "s3_path", "master_server_addr", "base_path")


def make_backends(settings: Settings) -> list["Backend"]:
    """Fastest first. None has touched its disk or server yet."""
    from lmcache_ascend.store.tiers.disk import Disk
    from lmcache_ascend.store.tiers.remote import Remote

    backends: list[Backend] = []
    if path := _disk_path(settings):
        backends.append(Disk(path, int(settings.max_local_disk_size * 2**30)))
    # A batch gets longer than a lookup waits, since saves and late reads are still of use.
    seconds = max(5.0, 2 * settings.tier_timeout)
    return backends + [Remote(spec, seconds) for spec in _remote_specs(settings)]


def describe_tiers(settings: Settings) -> tuple[str, ...]:
    """In words, with no secret."""
    path = _disk_path(settings)
    disk = [f"{settings.max_local_disk_size:g} GiB of disk in {path}"] if path else []
    return (*disk, *map(describe, _remote_specs(settings)))


def tier_notes(settings: Settings) -> list[str]:
    notes = []
    if settings.local_disk and not _disk_path(settings):
        notes.append("the disk is not used, because LMCACHE_MAX_LOCAL_DISK_SIZE is 0")
    if not settings.local_cpu and not describe_tiers(settings):
        notes.append("nothing is kept, because local_cpu is off and there is no lower tier")
    return notes


def describe(spec: Spec) -> str:
    place = "/".join(str(spec[key]) for key in _PLACE_KEYS if spec.get(key))
    return hide_secrets(f"{spec.get('type')} at {place}" if place else str(spec.get("type")), spec)


def hide_secrets(text: str, spec: Spec) -> str:
    for secret in sorted(_secrets(spec), key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"://[^/\s]*@", "://***@", text)


def spec_of_url(url: str) -> Spec:
    """The adapter spec for a remote URL. A bad URL gives a spec that says what is wrong."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("redis", "rediss", "valkey", "valkeys"):
            return _valkey_spec(parts)
        if parts.scheme == "s3":
            return _s3_spec(parts)
        if parts.scheme == "mooncakestore":
            master = f"{parts.hostname}:{parts.port or 50051}"
            return {
                "type": "mooncake",
                "master_server_addr": master,
                **dict(parse_qsl(parts.query)),
            }
        problem = "its scheme is not redis, rediss, valkey, valkeys, s3 or mooncakestore"
    except ValueError:
        problem = "its host, port or database number is not valid"
    return {"type": "remote_url", "problem": f"LMCACHE_REMOTE_URL cannot be used: {problem}"}


def _disk_path(settings: Settings) -> str | None:
    if settings.local_disk and settings.max_local_disk_size > 0:
        return os.path.abspath(settings.local_disk)
    return None


def _remote_specs(settings: Settings) -> list[Spec]:
    from_url = [spec_of_url(settings.remote_url)] if settings.remote_url else []
    return [*from_url, *settings.l2_adapters]


def _valkey_spec(url: SplitResult) -> Spec:
    database = url.path.strip("/")
    return {
        "type": "valkey",
        "startup_nodes": f"{url.hostname or ''}:{url.port or 6379}",
        "username": unquote(url.username or ""),
        "password": unquote(url.password or ""),
        "tls_enable": url.scheme in ("rediss", "valkeys"),
        "database_id": int(database) if database else None,
    }


def _s3_spec(url: SplitResult) -> Spec:
    query, environ = dict(parse_qsl(url.query)), os.environ
    region = query.get("region") or environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION")
    key_id, secret = unquote(url.username or ""), unquote(url.password or "")
    if not key_id and "AWS_SESSION_TOKEN" not in environ:  # the adapter leaves tokens to boto3
        key_id = environ.get("AWS_ACCESS_KEY_ID", "")
        secret = environ.get("AWS_SECRET_ACCESS_KEY", "")
    return {
        "type": "s3",
        "s3_endpoint": f"{url.hostname or ''}:{url.port}" if url.port else url.hostname,
        "s3_path": url.path.strip("/"),
        "s3_region": region or "us-east-1",
        "s3_num_io_threads": 8,
        "disable_tls": query.get("tls", "").lower() in ("0", "false", "no", "off"),
        "aws_access_key_id": key_id or None,
        "aws_secret_access_key": secret or None,
    }


def _secrets(spec: Spec) -> Iterator[str]:
    for key, value in spec.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif value and _SECRET_KEY.search(str(key)):
            yield str(value)
