"""Lists and deletes the objects in an S3 bucket. Only the chosen owners' keys are listed."""

import base64
import functools
import hashlib
import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlencode
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from lmcache_ascend.core.keys import MODEL_BYTES
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.store.tiers.format import NAMESPACE_1, NAMESPACE_2
from lmcache_ascend.store.tiers.remote.catalog import Catalog, Entry, Page
from lmcache_ascend.store.tiers.remote.connection import Delete, attempts
from lmcache_ascend.store.tiers.remote.keys import name_in, server_key
from lmcache_ascend.store.tiers.remote.s3_client import Client, Operation, Reply
from lmcache_ascend.store.tiers.remote.s3_errors import error_of

_PAGE_KEYS = 250  # S3 takes 1,000, but a page must be deleted within one call's time
_RIGHTS = "ListBucket, GetObject and DeleteObject to purge"
_MODEL_FOLDER = re.compile(f"{NAMESPACE_2}/([0-9a-f]{{{2 * MODEL_BYTES}}})/$")
_PASSING_CODES = ("SlowDown", "InternalError", "ServiceUnavailable")


class _Bucket(NamedTuple):
    path: str  # in a request. Empty if the host names the bucket
    prefix: str  # of our keys


class S3Catalog(Catalog):
    def __init__(
        self, client: Client, path: str, seconds: float, delete_first: Delete | None
    ) -> None:
        """`path` is what a request has before an object's key: nothing, or it ends in a slash."""
        super().__init__(delete_first)
        self._client, self._path, self._seconds = client, path, seconds

    def list_owned(self, owners: Owners, skipped_models: Container[bytes] = ()) -> Iterator[Page]:
        tenant = "" if owners.tenant is None else owners.tenant.hex()
        for model in self._list_models() if owners.models is None else owners.models:
            for page in self._pages(f"{NAMESPACE_2}/{model.hex()}/{tenant}"):
                yield page
                if model in skipped_models:
                    break

    def list_ownerless(self) -> Iterator[Page]:
        return self._pages(f"{NAMESPACE_1}@")

    def remove(self, entries: Sequence[Entry]) -> None:
        """The request succeeds even if no key could be deleted. Its answer lists those."""
        keys = [entry.key for entry in entries]
        for _ in attempts(self._seconds):
            (reply,) = self._client.send([_deletion(self._bucket, keys)])
            if (result := _document(reply, "DeleteResult")) is None:
                raise _error(reply, "DeleteObjects")
            failures = [
                Reply(0, error.findtext("{*}Code", ""), error.findtext("{*}Message", ""))
                for error in result.iterfind("{*}Error")
                if error.findtext("{*}Code") != "NoSuchKey"
            ]
            if not failures:
                return
            if failures[0].code not in _PASSING_CODES:
                break
        raise error_of(failures[0], _RIGHTS)

    def read_tails(self, entries: Sequence[Entry], nbytes: int) -> list[bytes]:
        headers = (("Range", f"bytes=-{nbytes}"),)
        paths = [self._path + server_key(entry.name) for entry in entries]
        replies = self._client.send([Operation("GetObject", "GET", p, "", headers) for p in paths])
        for reply in replies:
            if reply.status not in (200, 404):
                raise error_of(reply, _RIGHTS)
        return [reply.body for reply in replies]

    @functools.cached_property
    def _bucket(self) -> _Bucket:
        """A URL does not say whether its host or its path names the bucket, so both are tried."""
        first, _, rest = self._path.partition("/")
        refusals = []
        for bucket in dict.fromkeys([_Bucket("", self._path), _Bucket(first, rest)]):
            reply = self._ask_for_listing(bucket, f"{NAMESPACE_2}/", {"max-keys": "1"})
            if _document(reply, "ListBucketResult") is not None:
                return bucket
            if reply.may_pass:
                raise error_of(reply, _RIGHTS)
            refusals.append(reply)
        # The wrong guess gets a list of buckets, or asks for an object that is not there.
        telling = [reply for reply in refusals if reply.status != 200 and reply.code != "NoSuchKey"]
        raise _error((telling or refusals)[-1], "ListObjectsV2")

    def _list_models(self) -> Iterator[bytes]:
        for listing in self._listings(f"{NAMESPACE_2}/", {"delimiter": "/"}):
            for folder in listing.iterfind("{*}CommonPrefixes/{*}Prefix"):
                if found := _MODEL_FOLDER.search(folder.text or ""):
                    yield bytes.fromhex(found[1])

    def _pages(self, start: str) -> Iterator[Page]:
        for listing in self._listings(start, {"max-keys": str(_PAGE_KEYS)}):
            page = []
            for element in listing.iterfind("{*}Contents"):
                key = element.findtext("{*}Key", "")
                if name := name_in(key.removeprefix(self._bucket.prefix), server_key):
                    page.append(Entry(key, name, int(element.findtext("{*}Size", "0"))))
            yield page

    def _listings(self, start: str, options: dict[str, str]) -> Iterator[ElementTree.Element]:
        while True:
            reply = self._ask_for_listing(self._bucket, start, options)
            if (listing := _document(reply, "ListBucketResult")) is None:
                raise _error(reply, "ListObjectsV2")
            yield listing
            if listing.findtext("{*}IsTruncated") != "true":
                return
            token = listing.findtext("{*}NextContinuationToken")
            if not token or token == options.get("continuation-token"):
                raise _error(reply, "ListObjectsV2")
            options = options | {"continuation-token": token}

    def _ask_for_listing(self, bucket: _Bucket, start: str, options: dict[str, str]) -> Reply:
        fields = {"list-type": "2", "prefix": bucket.prefix + start, **options}
        query = urlencode(fields, quote_via=quote)
        return self._client.send([Operation("ListObjectsV2", "GET", bucket.path, query)])[0]


def _deletion(bucket: _Bucket, keys: Sequence[str]) -> Operation:
    objects = "".join(f"<Object><Key>{escape(key)}</Key></Object>" for key in keys)
    body = f"<Delete><Quiet>true</Quiet>{objects}</Delete>".encode()
    md5 = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
    headers = ("Content-MD5", md5), ("Content-Type", "application/xml")
    return Operation("DeleteObjects", "POST", bucket.path, "delete=", headers, body)


def _document(reply: Reply, tag: str) -> ElementTree.Element | None:
    """None unless the reply is an XML document of this kind."""
    try:
        root = ElementTree.fromstring(reply.body)
    except ElementTree.ParseError:
        return None
    return root if root.tag.rpartition("}")[2] == tag else None


def _error(reply: Reply, operation: str) -> ConnectionError:
    if reply.status != 200:
        return error_of(reply, _RIGHTS)
    return ConnectionError(
        f"the server does not answer {operation} as S3 does; delete the objects with its own tools"
    )
