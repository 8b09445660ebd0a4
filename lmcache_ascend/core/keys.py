"""Chunk keys: a SHA-256 chain over everything that decides a chunk's bytes."""

import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

KEY_FORMAT = 1
MODEL_BYTES, TENANT_BYTES = 8, 16
OWNER_BYTES = MODEL_BYTES + TENANT_BYTES


class EmbeddedItem(NamedTuple):
    """Content that token ids do not tell, such as an image, and the positions that it fills."""

    offset: int
    length: int
    digest: bytes


@dataclass(frozen=True)
class Inputs:
    """What a request's KV depends on besides its tokens."""

    head: bytes = b""  # bears on every position: salt, adapter, tags
    items: tuple[EmbeddedItem, ...] = ()
    limit: int | None = None  # content is unknown from this position on, so is never cached


def digest(*parts: bytes) -> bytes:
    """Hashes the parts with their lengths, so that no two lists of parts run together."""
    return sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()


def root_key(model_identity: bytes, chunk_tokens: int, lookahead_tokens: int) -> bytes:
    return digest(
        b"lmcache-ascend %d %d %d" % (KEY_FORMAT, chunk_tokens, lookahead_tokens), model_identity
    )


def owner_of(model_identity: bytes, cache_salt: str | None) -> bytes:
    """Says whose KV an object is: a digest of the model, then one of the tenant, or zeros.

    Both are in the keys too, so requests with equal keys have the same owner.
    """
    return digest(b"model", model_identity)[:MODEL_BYTES] + tenant_digest(cache_salt)


def tenant_digest(cache_salt: str | None) -> bytes:
    salt = str(cache_salt).encode(errors="surrogatepass")
    return digest(b"tenant", salt)[:TENANT_BYTES] if cache_salt else bytes(TENANT_BYTES)


class KeyChain:
    """A request's keys, computed as its tokens become known.

    A draft model's KV at one position depends on the tokens that follow it, so each key also
    covers `lookahead_tokens` past the end of its chunk.
    """

    def __init__(
        self, root: bytes, inputs: Inputs, chunk_tokens: int, lookahead_tokens: int = 0
    ) -> None:
        self._head = digest(root, inputs.head)
        self._inputs = inputs
        self._chunk_tokens = chunk_tokens
        self._lookahead_tokens = lookahead_tokens
        self._keys: list[bytes] = []

    @property
    def has_keys(self) -> bool:
        """False for a request that bypasses the cache."""
        return self._inputs.limit != 0

    def num_chunks(self, num_tokens: int) -> int:
        """How many chunks have a key once this many tokens are known."""
        if self._inputs.limit is not None:
            num_tokens = min(num_tokens, self._inputs.limit)
        return max(0, num_tokens - self._lookahead_tokens) // self._chunk_tokens

    def keys(self, tokens: Sequence[int], first_chunk: int, end_chunk: int) -> list[bytes]:
        if end_chunk > len(self._keys):
            self._extend(tokens, end_chunk)
        return self._keys[first_chunk:end_chunk]

    def key_before(self, tokens: Sequence[int], chunk: int) -> bytes:
        """Names all that precedes this chunk, the salt included."""
        chunk = min(chunk, self.num_chunks(len(tokens)))
        return self.keys(tokens, chunk - 1, chunk)[0] if chunk else self._head

    def all_keys(self, tokens: Sequence[int]) -> list[bytes]:
        """Past the limit too, where a later prompt may have these keys. Never save under those."""
        count = max(0, len(tokens) - self._lookahead_tokens) // self._chunk_tokens
        return self.keys(tokens, 0, count if self.has_keys else 0)

    def keys_of(self, tokens: Sequence[int]) -> list[bytes]:
        """Those of another prompt, with the same salt, adapter and tags."""
        other = KeyChain(b"", Inputs(), self._chunk_tokens, self._lookahead_tokens)
        other._head = self._head
        return other.all_keys(tokens)

    def _extend(self, tokens: Sequence[int], end_chunk: int) -> None:
        size, covered = self._chunk_tokens, self._chunk_tokens + self._lookahead_tokens
        base, end = len(self._keys) * size, end_chunk * size
        view = memoryview(_little_endian_int32(tokens, base, end + self._lookahead_tokens))
        key = self._keys[-1] if self._keys else self._head
        for start in range(base, end, size):
            link = sha256(key)
            link.update(view[start - base : start - base + covered])
            for item in self._inputs.items:
                if item.offset < start + covered and start < item.offset + item.length:
                    link.update(digest(b"%d %d" % (item.offset, item.length), item.digest))
            key = link.digest()
            self._keys.append(key)


def _little_endian_int32(tokens: Sequence[int], start: int, end: int) -> "array[int]":
    if isinstance(tokens, array) and tokens.typecode == "i":
        # vLLM's token buffer, whose own slices make a Python object of every token.
        packed = array("i", memoryview(tokens)[start:end].tobytes())
    else:
        packed = array("i", tokens[start:end])
    if sys.byteorder == "big":
        packed.byteswap()
    return packed
