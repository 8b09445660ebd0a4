"""What a check of the doctor reports, and how it is made safe to print."""

from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from lmcache_ascend.config import Settings
from lmcache_ascend.config.secrets import find_secrets, hide_in_log
from lmcache_ascend.config.settings import MAY_HOLD_SECRETS
from lmcache_ascend.core.labels import StrEnum


class Level(StrEnum):
    INFO = "info"
    WARNING = "warning"  # caching works, but more slowly or without a tier
    PROBLEM = "problem"  # caching would not work


class Finding(NamedTuple):
    name: str
    level: Level
    detail: str
    cure: str | None = None


def info(name: str, detail: object) -> Finding:
    return Finding(name, Level.INFO, str(detail))


def warning(name: str, detail: str, cure: str) -> Finding:
    return Finding(name, Level.WARNING, detail, cure)


def problem(name: str, detail: str, cure: str) -> Finding:
    return Finding(name, Level.PROBLEM, detail, cure)


def describe(error: BaseException) -> str:
    """The error and its root cause, since torch and vLLM wrap the one that says what is missing."""
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    return "\n".join(f"{type(e).__name__}: {e}" for e in dict.fromkeys([error, cause]))


def guarded(findings: Iterator[Finding]) -> Generator[Finding, None, None]:
    """Turns a check's exception into a problem, so that the rest of the report is still made."""
    try:
        yield from findings
    except Exception as error:
        yield problem("check", describe(error), "Report this, with the whole of this output.")


def scrub(finding: Finding, settings: Settings, secrets: Iterable[str] = ()) -> Finding:
    """Hides the settings' secrets and the given ones, which an error or a log may quote."""
    hidden = [*secrets, *find_secrets([getattr(settings, name) for name in MAY_HOLD_SECRETS])]
    cure = finding.cure and hide_in_log(finding.cure, hidden)
    return finding._replace(detail=hide_in_log(finding.detail, hidden), cure=cure)
