"""What a check of the doctor reports, and how it is made safe to print."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from lmcache_ascend.config import Settings, hide_secrets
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


def guarded(findings: Iterator[Finding]) -> Iterator[Finding]:
    """Turns a check's exception into a problem, so that the rest of the report is still made."""
    try:
        yield from findings
    except Exception as error:
        yield problem("check", describe(error), "Report this, with the whole of this output.")


def scrub(finding: Finding, settings: Settings) -> Finding:
    """Hides the settings' secrets, which another library's error may quote."""
    options = [settings.extra_config, *settings.l2_adapters, *settings.tiers]
    if password := re.match(r"\w+://[^:/]*:(.+)@", settings.remote_url or ""):
        options.append({"password": [password[1], unquote(password[1])]})
    return finding._replace(detail=hide_secrets(finding.detail, *options))
