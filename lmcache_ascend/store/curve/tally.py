"""One model's hits, as its engines have reported them and as the miniatures have had them."""

from collections import defaultdict
from collections.abc import Mapping

from lmcache_ascend.core.labels import Medium, MissReason
from lmcache_ascend.protocol.messages import Report
from lmcache_ascend.store.curve.simulation import Variant

# No lookup that the miniatures see has these tokens.
_NOT_LOOKED_UP = (
    MissReason.TOO_SHORT,
    MissReason.PARTIAL_CHUNK,
    MissReason.BYPASSED,
    MissReason.STORE_DOWN,
    MissReason.RANKS_NOT_READY,
)


class Tally:
    """The store is not told a chunk's tokens, which differ by model. So it works with shares."""

    def __init__(self) -> None:
        self.asked_tokens = 0
        self._looked_up_tokens = self._hit_tokens = self._remote_tokens = 0
        self._asked_chunks = 0
        self._hit_chunks: defaultdict[Variant, float] = defaultdict(float)

    def add_report(self, report: Report) -> None:
        self.asked_tokens += (asked := max(0, report.asked_tokens))
        left_out = sum(max(0, report.missed_tokens.get(reason, 0)) for reason in _NOT_LOOKED_UP)
        self._looked_up_tokens += max(0, asked - left_out)
        self._hit_tokens += sum(max(0, count) for count in report.hit_tokens.values())
        self._remote_tokens += max(0, report.hit_tokens.get(Medium.REMOTE, 0))

    def add_simulated(self, asked_chunks: int, hit_chunks: Mapping[Variant, float]) -> None:
        self._asked_chunks += asked_chunks
        for variant, count in hit_chunks.items():
            self._hit_chunks[variant] += count

    def hit_tokens(self, medium: Medium, factor: float) -> float:
        """The reported hits, and what the miniature of this size has gained or lost."""
        chunks = self._hit_chunks[medium, factor] - self._hit_chunks[medium, 1]
        gain = self._looked_up_tokens * chunks / (self._asked_chunks or 1)
        if self._remote_tokens:
            # A remote tier is taken to keep all that local ones do. So they must first take over
            # its hits before they add any, and it makes up for what they lose.
            gain = max(0, gain - self._remote_tokens)
        most = max(self._looked_up_tokens, self._hit_tokens)
        return min(max(0, self._hit_tokens + gain), most, self.asked_tokens)
