"""Translates LMCache's `remote_url` and `extra_config` into the spec of one remote tier."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from pydantic import TypeAdapter

from lmcache_ascend.config import mooncake

Spec = Mapping[str, Any]

# LMCache has these too. They are accepted, and then left out with a note.
UNSUPPORTED_SCHEMES = (
    *("lm", "redis-sentinel", "infinistore", "blackhole", "audit", "mock", "eic"),
    *("external", "plugin", "hf", "hf3fs", "azure", "bigtable", "sagemaker-hyperpod", "unix"),
)
_DEFAULT_TTL_SECONDS = 86400


class BadOption(Exception):
    """An option is wrong. The message quotes no value, which might be a misplaced secret."""


class _Options:
    """Reading an option removes it, so that `left` ends up with the options that nothing uses."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.left = {key: value for key, value in values.items() if value not in (None, "")}

    def text(self, *keys: str) -> str:
        values = [str(self.left.pop(key)) for key in keys if key in self.left]
        return values[0] if values else ""

    def number(self, *keys: str) -> int | None:
        text = self.text(*keys)
        try:
            return int(float(text)) if text else None
        except (ValueError, OverflowError):
            raise BadOption(f"{keys[0]} must be a number") from None

    def size(self, key: str) -> int | None:
        """In bytes. A "GB" is 2**30 of them, as in LMCache and Mooncake."""
        if not (text := self.text(key).lower()):
            return None
        with contextlib.suppress(ValueError):
            if found := re.fullmatch(r"\s*([\d.e+_]+)\s*([kmgt]?)(i?b|i)?\s*", text):
                size = float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")
                if size < 1 << 50:
                    return int(size)
        raise BadOption(f"{key} must be a number of bytes, or a size such as 64GB")

    def flag(self, key: str, default: bool = False) -> bool:
        text = self.text(key)
        try:
            return TypeAdapter(bool).validate_python(text) if text else default
        except ValueError:
            raise BadOption(f"{key} must be true or false") from None


def normalise(url: str) -> str:
    """Returns the URL with its scheme in lower case. Raises ValueError unless it has FORM."""
    scheme, separator, rest = url.partition("://")
    url = f"{scheme.lower()}://{rest}"
    if separator and scheme.lower() in UNSUPPORTED_SCHEMES:
        return url
    parts = urlsplit(url)
    # A password with a bare "/", "?" or "#" would be taken for the host, and be logged as one.
    if parts.scheme not in _SCHEMES or "@" in "".join(parts[2:]):
        raise ValueError("not a remote tier's URL")
    if parts.scheme == "fs":
        _directories(parts)
    elif parts.scheme == "mooncakestore" and not parts.netloc:
        pass  # its master may come from an option
    elif parts.scheme != "resp":  # its host and port may come from variables
        for node in _nodes(parts):
            address = urlsplit(f"//{node}")
            if not address.hostname or " " in node or address.port == 0:
                raise ValueError("not a host and a port")
    return url


def translate(url: str, extra_config: Mapping[str, Any] | None) -> tuple[Spec, list[str]]:
    """Returns the spec and the unused options' names. The URL's query beats `extra_config`."""
    try:
        parts = urlsplit(url)
        layers = [extra_config or {}, dict(parse_qsl(parts.query))]
        if parts.scheme == "mooncakestore":
            layers = [mooncake.with_one_name_each(layer) for layer in layers]
        options = _Options({key: value for layer in layers for key, value in layer.items()})
        spec = _SCHEMES[parts.scheme](parts, options)
    except ValueError:
        raise BadOption("a port and a database must be numbers, after a host") from None
    return {key: value for key, value in spec.items() if value is not None}, list(options.left)


def _valkey(url: SplitResult, options: _Options) -> Spec:
    username = options.text("valkey_username", "username")
    password = options.text("valkey_password", "password")
    database, path = options.number("valkey_database"), url.path.strip("/")
    return {
        "type": "valkey",
        "startup_nodes": ",".join(_host_and_port(node, 6379) for node in _nodes(url)),
        "cluster_mode": options.text("valkey_mode") == "cluster",
        "username": unquote(url.username or "") or username,
        "password": unquote(url.password or "") or password,
        "tls_enable": options.flag("tls_enable") or url.scheme in ("rediss", "valkeys"),
        "database_id": int(path) if path else database,
        "num_workers": options.number("valkey_num_workers", "valkey_sync_num_workers"),
        "ttl_seconds": _ttl_seconds(options),
    }


def _ttl_seconds(options: _Options) -> int | None:
    seconds = options.number("valkey_ttl_sec")
    if not options.flag("valkey_enable_ttl", default=bool(seconds)):
        return None
    if seconds and seconds < 0:
        raise BadOption("valkey_ttl_sec must be above 0")
    return seconds or _DEFAULT_TTL_SECONDS


def _resp(url: SplitResult, options: _Options) -> Spec:
    """The same server as for `valkey://`, with variables for whatever the settings leave out."""
    port = url.port or int(os.getenv("LMCACHE_RESP_PORT") or 0) or 6379
    host = url.hostname or os.getenv("LMCACHE_RESP_HOST")
    if not host:
        raise BadOption("resp:// needs a host, in the URL or in LMCACHE_RESP_HOST")
    credentials, at, _ = url.netloc.rpartition("@")
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    spec = _valkey(url._replace(netloc=f"{credentials}{at}{address}"), options)
    return {
        **spec,
        "username": spec["username"] or os.getenv("LMCACHE_RESP_USERNAME", ""),
        "password": spec["password"] or os.getenv("LMCACHE_RESP_PASSWORD", ""),
        "num_workers": options.number("resp_num_threads") or spec["num_workers"],
    }


def _files(url: SplitResult, options: _Options) -> Spec:
    subfolder = options.text("fs_connector_relative_tmp_dir")
    if os.path.isabs(subfolder) or ".." in subfolder.split("/"):
        raise BadOption("fs_connector_relative_tmp_dir must be a folder inside the URL's")
    return {
        "type": "files",
        "base_path": ",".join(_directories(url)),
        "relative_tmp_dir": subfolder or None,
    }


def _s3(url: SplitResult, options: _Options) -> Spec:
    keys = options.text("aws_access_key_id"), options.text("aws_secret_access_key")
    if url.username:
        keys = unquote(url.username), unquote(url.password or "")
    elif not keys[0] and not os.getenv("AWS_SESSION_TOKEN"):  # the adapter leaves tokens to boto3
        keys = os.getenv("AWS_ACCESS_KEY_ID", ""), os.getenv("AWS_SECRET_ACCESS_KEY", "")
    region = options.text("s3_region") or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    return {
        "type": "s3",
        "s3_endpoint": url.netloc.rpartition("@")[2],
        "s3_path": url.path.strip("/"),
        "s3_region": region or "us-east-1",
        "s3_num_io_threads": options.number("s3_num_io_threads") or 8,
        "s3_prefer_http2": options.flag("s3_prefer_http2", default=True),
        "s3_enable_s3express": options.flag("s3_enable_s3express"),
        "disable_tls": options.flag("disable_tls"),
        "aws_access_key_id": keys[0] or None,
        "aws_secret_access_key": keys[1] or None,
    }


def _mooncake(url: SplitResult, options: _Options) -> Spec:
    master = options.text("master_server_address").strip()
    if not (master or url.netloc):
        raise BadOption("mooncakestore:// needs a host, in the URL or in master_server_address")
    if not re.search(r"://|:\d+$", master):
        master = _host_and_port(master or url.netloc, 50051)
    protocol = options.text("protocol").strip().lower() or "tcp"
    if not re.fullmatch(r"[a-z_]+", protocol):
        raise BadOption("protocol must be one of Mooncake's, such as tcp, rdma or ascend")
    tenant = options.text("tenant_id").strip()
    return {
        "type": "mooncake",
        "master_server_addr": master,
        "local_hostname": options.text("local_hostname") or None,
        "metadata_server": options.text("metadata_server") or mooncake.NO_METADATA_SERVER,
        "protocol": protocol,
        "rdma_devices": options.text("device_name"),
        "ascend_device": options.number("ascend_device"),
        "global_segment_size": options.size("global_segment_size") or 0,
        "local_buffer_size": options.size("local_buffer_size") or 1 << 30,
        "tenant_id": None if tenant in ("", "default") else tenant,
    }


def _nodes(url: SplitResult) -> list[str]:
    """LMCache's manual has a space after each comma."""
    return re.split(", *", url.netloc.rpartition("@")[2])


def _directories(url: SplitResult) -> list[str]:
    """The host means nothing. Without its port it is more likely a path that lacks a slash."""
    paths = [path.strip() for path in url.path.split(",")]
    if (url.netloc and url.port is None) or not all(map(os.path.isabs, paths)):
        raise ValueError("not a list of absolute paths")
    return [os.path.normpath(path) for path in paths]


def _host_and_port(node: str, default_port: int) -> str:
    parts = urlsplit(f"//{node}")
    if not parts.hostname:
        raise ValueError
    return f"{parts.hostname}:{parts.port or default_port}"


_SCHEMES = {
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys"), _valkey),
    "resp": _resp,
    "s3": _s3,
    "mooncakestore": _mooncake,
    "fs": _files,
}
FORM = (
    "fs:///path, or scheme://[user:password@]host[:port] with the scheme one of "
    f"{', '.join(scheme for scheme in _SCHEMES if scheme != 'fs')}, "
    "and any / ? # @ in the password percent-encoded"
)
