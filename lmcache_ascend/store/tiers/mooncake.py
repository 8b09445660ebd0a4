"""A connection to Mooncake Store through its own client: LMCache's wheels lack their adapter."""

from collections.abc import Sequence

from lmcache_ascend.config.remote_url import Spec
from lmcache_ascend.install import pip_command
from lmcache_ascend.store.tiers import format
from lmcache_ascend.store.tiers.base import Item, ReadResult

_NO_SPACE = -200


class MooncakeConnection:
    def __init__(self, spec: Spec) -> None:
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            cure = pip_command("mooncake-transfer-engine-non-cuda")
            raise ImportError(f"its client does not load ({error}). Run: {cure}") from None
        self._client = MooncakeDistributedStore()
        status = self._client.setup(
            spec["local_hostname"],
            spec["metadata_server"],
            spec["global_segment_size"],
            spec["local_buffer_size"],
            spec["protocol"],
            spec["rdma_devices"],
            spec["master_server_addr"],
        )
        if status:
            raise ConnectionError(f"the master cannot be reached (error {status})")

    def has(self, names: Sequence[bytes]) -> list[bool]:
        answers = self._client.batch_is_exist([_key(name) for name in names])
        if len(answers) != len(names) or min(answers) < 0:
            raise ConnectionError("the master does not answer")
        return [answer == 1 for answer in answers]

    def get(self, items: Sequence[Item]) -> list[ReadResult]:
        return [self._get(item) for item in items]

    def put(self, items: Sequence[Item]) -> None:
        for name, _, data in items:
            status = self._client.put_parts(_key(name), data, format.trailer(name, data))
            if status == _NO_SPACE:
                raise OSError("no segment has room: lend some memory with global_segment_size")
            if status:
                raise ConnectionError(f"a write failed (error {status})")

    def delete(self, names: Sequence[bytes]) -> None:
        for name in names:
            self._client.remove(_key(name), True)  # despite the lease that reading it took

    def close(self) -> None:
        self._client.close()

    def _get(self, item: Item) -> ReadResult:
        buffer = self._client.get_buffer(_key(item.name))
        if buffer is None:
            return ReadResult.MISSING
        is_intact = format.unpack(item.name, memoryview(buffer).cast("B"), item.data)
        return ReadResult.INTACT if is_intact else ReadResult.DAMAGED


def _key(name: bytes) -> str:
    return f"{format.NAMESPACE}@{name.hex()}"
