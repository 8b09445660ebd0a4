"""Times the calls that vLLM makes to a connector, and shows them to tests."""

import inspect
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

_HOOKS = [
    "request_finished_all_groups",
    *(
        name
        for name, member in vars(KVConnectorBase_V1).items()
        if inspect.isfunction(member) and not name.startswith("_")
    ),
]


@dataclass(frozen=True)
class Call:
    rank: int | None  # None for the scheduler
    hook: str
    arguments: tuple[Any, ...]
    result: Any


class Hooks:
    """`seconds` and `counts` are by rank and hook. A hook that another one calls is not seen."""

    def __init__(self) -> None:
        self.seconds: defaultdict[tuple[int | None, str], float] = defaultdict(float)
        self.counts: Counter[tuple[int | None, str]] = Counter()
        self.listeners: list[Callable[[Call], None]] = []
        self._inside = False

    def record(self) -> list[Call]:
        """A list that gains every call from now on."""
        calls: list[Call] = []
        self.listeners.append(calls.append)
        return calls

    def watch(self, connector: Any, rank: int | None) -> None:
        for hook in _HOOKS:
            if hasattr(connector, hook):
                setattr(connector, hook, self._timed(getattr(connector, hook), rank, hook))

    def _timed(self, method: Callable[..., Any], rank: int | None, hook: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if self._inside:
                return method(*arguments, **keywords)
            self._inside, start = True, time.perf_counter()
            try:
                result = method(*arguments, **keywords)
            finally:
                self._inside = False
            self.seconds[rank, hook] += time.perf_counter() - start
            self.counts[rank, hook] += 1
            for listener in self.listeners:
                listener(Call(rank, hook, (*arguments, *keywords.values()), result))
            return result

        return timed
