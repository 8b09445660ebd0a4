"""Makes LMCache's keys cover all that decides a chunk's bytes.

LMCache hashes token ids alone. A request's salt, adapter and images are folded into those ids here,
as are the tokens that a draft model looks ahead to. A request with none of them keeps the hashes
that LMCache's controller computes. What is the same for a whole rank goes into the model name.
"""

from collections.abc import Sequence

from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase

from lmcache_ascend.core.keys import Inputs, KeyChain, digest
from lmcache_ascend.integration.vllm.requests import RequestReader
from lmcache_ascend.integration.vllm.setup import Setup

_HASH_BYTES = 9  # LMCache's hashes have 64 bits, signed or not


def model_name(setup: Setup, model_identity: bytes, shard_fingerprint: bytes) -> str:
    effects = (name.encode() for name in setup.effects_on_kv)
    suffix = digest(model_identity, shard_fingerprint, *effects).hex()[:32]
    return f"{setup.vllm_config.model_config.hf_text_config.model_type}-{suffix}"


def chunk_hash(key: bytes) -> int:
    return int.from_bytes(key, "big", signed=True)


class HashChain(KeyChain):
    """A request's chunk hashes, as the tracker's keys."""

    def __init__(
        self, database: ChunkedTokenDatabase, reset_salt: bytes, inputs: Inputs, lookahead: int
    ) -> None:
        super().__init__(b"", inputs, database.chunk_size, lookahead)
        self._database = database
        # What to fold into the token at each position. The chain carries it to every later chunk.
        self._folded = [(item.offset, b"%d " % item.length + item.digest) for item in inputs.items]
        if reset_salt or inputs.head:
            self._folded.append((0, digest(reset_salt, inputs.head)))

    def hashed_ids(self, tokens: Sequence[int], end_chunk: int) -> list[int]:
        size, lookahead = self._chunk_tokens, self._lookahead_tokens
        ids = list(tokens[: end_chunk * size + lookahead])
        for position, content in self._folded:
            if position < len(ids):
                ids[position] = _fold(ids[position], content)
        for end in range(size, end_chunk * size + 1, size) if lookahead else ():
            ids[end - 1] = _fold(ids[end - 1], repr(ids[end : end + lookahead]).encode())
        return ids[: end_chunk * size]

    def _extend(self, tokens: Sequence[int], end_chunk: int) -> None:
        chunks = self._database.process_tokens(self.hashed_ids(tokens, end_chunk), make_key=False)
        self._keys = [value.to_bytes(_HASH_BYTES, "big", signed=True) for _, _, value in chunks]


class HashingReader(RequestReader):
    def __init__(self, setup: Setup, database: ChunkedTokenDatabase) -> None:
        super().__init__(setup)
        self._database = database

    def _chain(self, root: bytes, inputs: Inputs) -> HashChain:
        return HashChain(self._database, self._reset_salt, inputs, self._lookahead_tokens)


def _fold(token_id: int, content: bytes) -> int:
    return int.from_bytes(digest(b"%d" % token_id, content)[:16], "big")
