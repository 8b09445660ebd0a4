"""Measures how fast a lower tier reads.

A small read is slower for each byte than a large one, since latency bounds it. So a speed is kept
for each size of fetch, in steps of four.
"""

from dataclasses import dataclass

_REMEMBERED_SECONDS = 2.0  # of reading
# A tier that was too slow is not read, and so not measured. After this long it gets another trial.
FRESH_SECONDS = 10.0
_PROOF_ROUNDS, _PROOF_SECONDS = 4, 1.0  # of reading, whichever comes first
_SIMILAR, _FORGETTING = 4, 0.99


@dataclass
class _Sample:
    nbytes: float = 0.0
    seconds: float = 0.0
    taken_at: float = 0.0
    rounds: int = 0
    last_rate: float = 0.0  # of the last round alone

    def seconds_for(self, nbytes: int) -> float:
        return nbytes * self.seconds / self.nbytes


class ReadSpeed:
    def __init__(self, max_reads: int) -> None:
        self.latest: float | None = None  # bytes a second
        self.is_behind = False  # a lookup has given up on the round of reads that is under way
        self.is_too_slow = False  # for `status`
        self._judged_bytes = 0.0
        self._max_reads = max_reads
        self._samples: dict[int, _Sample] = {}  # by size class
        self._round_start, self._round_reads, self._round_bytes = 0.0, 0, 0

    def start(self, now: float) -> None:
        """Begins a round, as when an idle tier is given a read."""
        self._round_start, self._round_reads, self._round_bytes = now, 0, 0
        self.is_behind = False

    def add(self, nbytes: int, fetch_bytes: int, now: float, is_idle: bool) -> None:
        """A read has ended. Reads that run together end together, so only whole rounds count."""
        self._round_reads += 1
        self._round_bytes += nbytes
        if self._round_reads < self._max_reads and not is_idle:
            return
        if self._round_bytes and now > self._round_start:
            old = self._samples.get(_size_class(fetch_bytes), _Sample())
            is_fresh = now - old.taken_at < FRESH_SECONDS and old.seconds
            weight = min(1.0, _REMEMBERED_SECONDS / old.seconds) if is_fresh else 0.0
            seconds = now - self._round_start
            new = self._samples[_size_class(fetch_bytes)] = _Sample(
                nbytes=weight * old.nbytes + self._round_bytes,
                seconds=weight * old.seconds + seconds,
                taken_at=now,
                rounds=old.rounds + 1 if is_fresh else 1,
                last_rate=self._round_bytes / seconds,
            )
            self.latest = new.nbytes / new.seconds
        self.start(now)

    def seconds_for(self, nbytes: int, fetch_bytes: int) -> float:
        """The time for this part of a fetch, or 0 if no fetch of that size has been measured."""
        sample = self._samples.get(_size_class(fetch_bytes))
        return sample.seconds_for(nbytes) if sample else 0.0

    def is_within(self, fetch_bytes: int, seconds: float, now: float) -> bool | None:
        """Whether such a fetch would end within that time. None if only a trial can tell."""
        size_class = _size_class(fetch_bytes)
        if (own := self._samples.get(size_class)) is None:
            smaller = (sample for each, sample in self._samples.items() if each < size_class)
            return any(sample.seconds_for(fetch_bytes) <= seconds for sample in smaller) or None
        if own.seconds_for(fetch_bytes) <= seconds:
            return True
        # A verdict turns away every fetch in the queue, so one slow round must not give it.
        is_proven = own.rounds >= _PROOF_ROUNDS or own.seconds >= _PROOF_SECONDS
        is_still_slow = own.last_rate * seconds < fetch_bytes
        return False if is_proven and is_still_slow and now - own.taken_at < FRESH_SECONDS else None

    def note_verdict(self, fetch_bytes: int, pays: bool) -> None:
        """A fetch far smaller than recent ones says little of the tier, since latency bounds it."""
        if _SIMILAR * fetch_bytes >= self._judged_bytes:
            self.is_too_slow = not pays
        self._judged_bytes = max(fetch_bytes, _FORGETTING * self._judged_bytes)


def _size_class(nbytes: int) -> int:
    return nbytes.bit_length() // 2
