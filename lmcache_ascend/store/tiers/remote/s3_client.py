"""Sends S3 requests through AWS's own client: many at once, with retries and a deadline."""

import concurrent.futures
import io
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import xxhash
from awscrt import auth, http, s3
from awscrt import io as crt_io

from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.install import pip_command
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult
from lmcache_ascend.store.tiers.remote.connection import attempts
from lmcache_ascend.store.tiers.remote.tls import check_handshake

_PART_BYTES = 8 << 20
_TARGET_GBPS = 25.0  # the client opens up to 2.5 connections for each
_PASSING_STATUSES = (408, 412, 429, 500, 502, 503, 504)  # 412: replaced between two of its parts
# The client retries these replies itself, and then gives only its own name for them.
_RETRIED = {
    "AWS_ERROR_S3_SLOW_DOWN": (503, "SlowDown"),
    "AWS_ERROR_S3_INTERNAL_ERROR": (500, "InternalError"),
}
_OPERATIONS = {
    "HEAD": (s3.S3RequestType.DEFAULT, "HeadObject"),
    "GET": (s3.S3RequestType.GET_OBJECT, None),
    "PUT": (s3.S3RequestType.PUT_OBJECT, None),
    "DELETE": (s3.S3RequestType.DEFAULT, "DeleteObject"),
}


class Request(NamedTuple):
    method: str
    key: str
    item: Item | None = None  # what a PUT sends, or a GET fills


class Operation(NamedTuple):
    """A request that is sent as it stands, and whose answer is small enough to keep."""

    name: str  # S3's
    method: str
    path: str
    query: str = ""  # percent-encoded
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""


@dataclass(frozen=True)
class Reply:
    status: int  # 200 for any success, and 0 if no answer came
    code: str = ""  # S3's name for the error, or else the client's. An answer to HEAD has none
    message: str = ""
    result: ReadResult = ReadResult.MISSING  # of a GET
    body: bytes = b""  # of an `Operation` that succeeded

    @property
    def may_pass(self) -> bool:
        return self.status in (0, *_PASSING_STATUSES) or self.code == "RequestTimeout"

    def __str__(self) -> str:
        name = f"{self.status or ''} {self.code}".strip()
        return f"{name}: {self.message.rstrip('.')}" if self.message else name


class Client:
    def __init__(self, spec: Spec, seconds: float) -> None:
        for option in "s3_endpoint", "s3_region":
            if not spec.get(option):
                raise ValueError(f"{option} is required")
        self._host = str(spec["s3_endpoint"]).removeprefix("s3://")
        self._seconds, self._uses_tls = seconds, not spec.get("disable_tls")
        self._client = _make_client(spec)

    def send(self, requests: Sequence[Request | Operation]) -> list[Reply]:
        """Repeats what fails for a reason that may pass, and gives the last reply to each request.

        Raises TimeoutError if a request has had no reply at all.
        """
        replies: dict[int, Reply] = {}
        pending = list(range(len(requests)))
        for seconds in attempts(self._seconds):
            answers = self._send_once([requests[index] for index in pending], seconds)
            replies |= {i: reply for i, reply in zip(pending, answers, strict=True) if reply}
            if len(replies) < len(requests):
                raise TimeoutError(f"the server did not answer within {self._seconds:g} s")
            if not (pending := [index for index in pending if replies[index].may_pass]):
                break
        return [replies[index] for index in range(len(requests))]

    def check_tls(self) -> None:
        """Raises if TLS is why requests get no reply."""
        address = urlsplit(f"//{self._host}")
        if self._uses_tls and address.hostname:
            port = address.port or 443
            check_handshake(address.hostname, port, self._seconds / 4, "set disable_tls")

    def _send_once(
        self, requests: Sequence[Request | Operation], seconds: float
    ) -> list[Reply | None]:
        transfers: list[_Transfer] = []
        try:
            for request in requests:
                transfers.append(_Transfer(self._client, self._host, request))
            concurrent.futures.wait([transfer.future for transfer in transfers], seconds)
            return [transfer.reply() for transfer in transfers]
        finally:
            for transfer in transfers:
                transfer.end()


class _Transfer:
    """One attempt at a request."""

    def __init__(self, client: s3.S3Client, host: str, request: Request | Operation) -> None:
        self._upload: _Upload | None = None
        self._download: _Download | None = None
        self._chunks: list[bytes] = []
        if isinstance(request, Operation):
            self._request = _start_operation(client, host, request, self._chunks)
        else:
            self._request = self._start(client, host, request)
        self.future = self._request.finished_future

    def _start(self, client: s3.S3Client, host: str, request: Request) -> s3.S3Request:
        method, key, item = request
        self._upload = _Upload(item) if item and method == "PUT" else None
        self._download = _Download(item) if item and method == "GET" else None
        headers = http.HttpHeaders([("Host", host)])
        if self._upload:
            headers.add("Content-Length", str(self._upload.size))
            headers.add("Content-Type", "application/octet-stream")
        kind, operation = _OPERATIONS[method]
        return client.make_request(
            type=kind,
            operation_name=operation,
            request=http.HttpRequest(method, f"/{quote(key)}", headers, self._upload),
            on_body=self._download.receive if self._download else None,
        )

    def reply(self) -> Reply | None:
        if not self.future.done():
            return None
        error = self.future.exception()
        if error is None and self._download:
            return Reply(200, result=self._download.judge())
        if error is None:
            return Reply(200, body=b"".join(self._chunks))
        name, status = getattr(error, "name", ""), getattr(error, "status_code", 0)
        if status == 416 and self._download:  # the object lacks even its first byte
            return Reply(200, result=ReadResult.DAMAGED)
        if status >= 300:
            body = (getattr(error, "body", None) or b"").decode(errors="replace")
            return Reply(status, _element("Code", body), _element("Message", body))
        if name in _RETRIED:
            return Reply(*_RETRIED[name])
        return Reply(0, name, getattr(error, "message", str(error)))

    def end(self) -> None:
        """Takes the item back. A request that is cancelled may still run for a while."""
        if not self.future.done():
            self._request.cancel()
        if body := self._upload or self._download:
            body.detach()


class _Body:
    """Lends an item to the client's threads until `detach`."""

    def __init__(self, item: Item) -> None:
        self._item: Item | None = item
        self._lock = threading.Lock()

    def detach(self) -> None:
        with self._lock:
            self._item = None


class _Upload(_Body, io.RawIOBase):
    def __init__(self, item: Item) -> None:
        super().__init__(item)
        self._trailer = format.trailer(item)
        self._position = 0
        self.size = len(item.data) + len(self._trailer)

    def readinto(self, buffer: Any) -> int:
        with self._lock:
            if self._item is None:
                return 0  # the request then fails, as its body is short
            data, start = self._item.data, self._position
            rest = data[start:] if start < len(data) else self._trailer[start - len(data) :]
            piece = memoryview(rest)[: len(buffer)]
            format.copy(piece, buffer)
            self._position += len(piece)
            return len(piece)


class _Download(_Body):
    def __init__(self, item: Item) -> None:
        super().__init__(item)
        self._trailer_bytes = format.trailer_bytes(item.name)
        self._size, self._tail = 0, b""

    def receive(self, chunk: bytes, offset: int, **_: object) -> None:
        """The client delivers the chunks in order."""
        with self._lock:
            if self._item is not None:
                target = self._item.data[offset : offset + len(chunk)]
                format.copy(memoryview(chunk)[: len(target)], target)
            self._size = offset + len(chunk)
            self._tail = (self._tail + chunk[-self._trailer_bytes :])[-self._trailer_bytes :]

    def judge(self) -> ReadResult:
        assert self._item
        size, data = self._size - len(self._tail), self._item.data
        checksum = xxhash.xxh3_64_intdigest(data[:size]) if size <= len(data) else None
        return format.check(self._item, size, checksum, self._tail)


def _start_operation(
    client: s3.S3Client, host: str, operation: Operation, chunks: list[bytes]
) -> s3.S3Request:
    """The answer's body is added to `chunks`."""
    headers = http.HttpHeaders([("Host", host), *operation.headers])
    if operation.body:
        headers.add("Content-Length", str(len(operation.body)))
    target = f"/{quote(operation.path)}?{operation.query}".removesuffix("?")
    body = io.BytesIO(operation.body) if operation.body else None
    return client.make_request(
        type=s3.S3RequestType.DEFAULT,
        operation_name=operation.name,
        request=http.HttpRequest(operation.method, target, headers, body),
        on_body=lambda chunk, **_: chunks.append(bytes(chunk)),
    )


def _element(name: str, xml: str) -> str:
    found = re.search(f"<{name}>([^<]*)<", xml)
    return found[1] if found else ""


def _make_client(spec: Spec) -> s3.S3Client:
    region, is_express = spec["s3_region"], bool(spec.get("s3_enable_s3express"))
    signing = s3.create_default_s3_signing_config(
        region=region, credential_provider=_credentials(spec)
    )
    if is_express:
        signing = signing.replace(algorithm=auth.AwsSigningAlgorithm.V4_S3EXPRESS)
    options: dict[str, Any] = {}
    if spec.get("disable_tls"):
        options["tls_mode"] = s3.S3RequestTlsMode.DISABLED
    elif spec.get("s3_prefer_http2", True):
        tls = crt_io.ClientTlsContext(crt_io.TlsContextOptions()).new_connection_options()
        tls.set_alpn_list(["h2", "http/1.1"])
        options["tls_connection_options"] = tls
    # By default the client's own retries outlast a call, whose error would then name no reason.
    if hasattr(s3, "S3RetryConfig"):
        options["retry_config"] = s3.S3RetryConfig(
            max_retries=3,
            backoff_scale_factor_ms=25,
            retry_mode=s3.S3RetryMode.EXPONENTIAL_BACKOFF,
        )
    threads = crt_io.EventLoopGroup(int(spec.get("s3_num_io_threads", 8)))
    return s3.S3Client(
        bootstrap=crt_io.ClientBootstrap(threads, crt_io.DefaultHostResolver(threads)),
        region=region,
        signing_config=signing,
        enable_s3express=is_express,
        part_size=_PART_BYTES,
        throughput_target_gbps=_TARGET_GBPS,
        **options,
    )


def _credentials(spec: Spec) -> auth.AwsCredentialsProvider:
    """Keys that the settings lack come from boto3, which knows tokens, profiles and roles."""
    key_id, secret = spec.get("aws_access_key_id"), spec.get("aws_secret_access_key")
    if key_id and secret:
        return auth.AwsCredentialsProvider.new_static(key_id, secret)
    cure = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    try:
        import boto3
    except ImportError:
        raise ImportError(f"it has no keys: {cure}, or run: {pip_command('boto3')}") from None
    if (source := boto3.Session().get_credentials()) is None:
        raise PermissionError(f"boto3 found no keys: {cure}")

    def current() -> auth.AwsCredentials:
        keys = source.get_frozen_credentials()
        return auth.AwsCredentials(keys.access_key, keys.secret_key, keys.token)

    return auth.AwsCredentialsProvider.new_delegate(current)
