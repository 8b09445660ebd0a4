"""A connection to an S3 bucket: what the server's replies mean for an object.

LMCache's adapter answers lookups from a cache, and reports throttling and refusals as misses.
"""

import os
import time
from collections.abc import Sequence

from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.store.tiers.base import Item, ReadResult
from lmcache_ascend.store.tiers.remote.connection import CANARY, Connection, Delete, Purger
from lmcache_ascend.store.tiers.remote.keys import server_key
from lmcache_ascend.store.tiers.remote.s3_catalog import S3Catalog
from lmcache_ascend.store.tiers.remote.s3_client import Client, Reply, Request
from lmcache_ascend.store.tiers.remote.s3_errors import error_of

_CANARY_RENEWAL_SECONDS = 3600  # a lifecycle rule takes at least a day


class S3Connection(Connection):
    def __init__(self, spec: Spec, seconds: float) -> None:
        self._client, self._seconds = Client(spec, seconds), seconds
        self._path = f"{spec['s3_path']}/" if spec.get("s3_path") else ""
        # S3 answers 403 for a missing object unless the key has the right to ListBucket.
        self._denies_misses = False
        self._canary_due_at = 0.0

    def check(self) -> None:
        """Asks for an object that nobody has, by GET, since an answer to HEAD gives no reason."""
        try:
            (reply,) = self._client.send([self._request("GET", os.urandom(len(CANARY.name)))])
        except TimeoutError:
            self._client.check_tls()
            raise
        if reply.status == 0:
            self._client.check_tls()
        if reply.code in ("AccessDenied", "NoSuchBucket"):
            self._require_canary()  # some servers make the bucket at its first write
        elif reply.status != 404:
            raise error_of(reply)
        self._denies_misses = reply.code == "AccessDenied"

    def has(self, names: Sequence[bytes]) -> list[bool]:
        replies = self._fetch([self._request("HEAD", name) for name in names])
        return [reply.status == 200 for reply in replies]

    def get(self, items: Sequence[Item]) -> list[ReadResult]:
        replies = self._fetch([self._request("GET", item.name, item) for item in items])
        return [reply.result for reply in replies]

    def put(self, items: Sequence[Item]) -> None:
        """Renews the canary too, for hosts that can neither write it nor list the bucket."""
        if time.monotonic() >= self._canary_due_at and not any(i is CANARY for i in items):
            items = [*items, CANARY]
        self._change([self._request("PUT", item.name, item) for item in items])
        if items[-1] is CANARY:
            self._canary_due_at = time.monotonic() + _CANARY_RENEWAL_SECONDS

    def delete(self, names: Sequence[bytes]) -> None:
        self._change([self._request("DELETE", name) for name in names])

    def purger(self, delete_first: Delete | None = None) -> Purger:
        return S3Catalog(self._client, self._path, self._seconds, delete_first)

    def close(self) -> None:
        """The client has no call for this. Its threads end when it is freed."""

    def _fetch(self, requests: Sequence[Request]) -> list[Reply]:
        """Raises unless each reply means that its object is there, or that it is not."""
        replies = self._client.send(requests)
        for reply in replies:
            is_denied = reply.status == 403 and reply.code in ("", "AccessDenied")
            is_absent = reply.status == 404 and reply.code != "NoSuchBucket"
            if not (reply.status == 200 or is_absent or (is_denied and self._denies_misses)):
                raise error_of(self._with_reason(reply))
        statuses = [reply.status for reply in replies]
        if 403 in statuses and 200 not in statuses:
            self._require_canary()
        return replies

    def _change(self, requests: Sequence[Request]) -> None:
        for request, reply in zip(requests, self._client.send(requests), strict=True):
            if reply.status != 200 and (request.method, reply.status) != ("DELETE", 404):
                raise error_of(reply)

    def _require_canary(self) -> None:
        """Proves that the key can read, by an object that is written first if need be."""
        get, put = self._request("GET", CANARY.name), self._request("PUT", CANARY.name, CANARY)
        (reply,) = self._client.send([get])
        if reply.status in (403, 404) and self._client.send([put])[0].status == 200:
            (reply,) = self._client.send([get])
        if reply.status != 200:
            raise error_of(reply)

    def _with_reason(self, reply: Reply) -> Reply:
        """A refusal of HEAD has no code, so this asks for one by GET."""
        if reply.code or reply.may_pass:
            return reply
        (again,) = self._client.send([self._request("GET", CANARY.name)])
        return again if again.status == reply.status else reply

    def _request(self, method: str, name: bytes, item: Item | None = None) -> Request:
        return Request(method, self._path + server_key(name), item)
