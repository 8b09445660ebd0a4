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
    """The calls so far. `seconds` and `counts` are by rank and hook, without nested calls."""

    def __init__(self) -> None:
        self.seconds: defaultdict[tuple[int | None, str], float] = defaultdict(float)
        self.counts: Counter[tuple[int | None, str]] = Counter()
        self.listeners: list[Callable[[Call], None]] = []
        self.clock: Callable[[], float] = time.perf_counter
        self._inside = False

    def record(self) -> list[Call]:
        """Returns a list to which every later call is appended."""
        calls: list[Call] = []
        self.listeners.append(calls.append)
        return calls

    def watch(self, connector: Any, rank: int | None) -> None:
        """Wraps the connector's hooks. `rank` is None for the scheduler's connector."""
        for hook in _HOOKS:
            if hasattr(connector, hook):
                setattr(connector, hook, self._timed(getattr(connector, hook), rank, hook))

    def _timed(self, method: Callable[..., Any], rank: int | None, hook: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if self._inside:
                return method(*arguments, **keywords)
            self._inside, start = True, self.clock()
            try:
                result = method(*arguments, **keywords)
            finally:
                self._inside = False
            self.seconds[rank, hook] += self.clock() - start
            self.counts[rank, hook] += 1
            for listener in self.listeners:
                listener(Call(rank, hook, (*arguments, *keywords.values()), result))
            return result

        return timed
