"""Shows the doctor's findings as they come: on the terminal, as JSON, and in the report's file."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from lmcache_ascend.cli.doctor.findings import Finding, Level

_PREFIXES = {Level.INFO: "", Level.WARNING: "WARNING: ", Level.PROBLEM: "PROBLEM: "}
_HEADING = (
    "Report of `lmcache-ascend doctor`, begun at %Y-%m-%d %H:%M UTC.\n"
    "If no verdict ends this file, the run was killed during the last section.\n"
)


class ReportError(Exception):
    """The report's file cannot be written."""


class Output:
    """Creates the report's file at once. It and every method may raise ReportError."""

    def __init__(self, as_json: bool, report: Path | None) -> None:
        self._as_json, self._report = as_json, report
        # JSON takes standard output, so a report then shows its progress on standard error.
        self._terminal = (sys.stderr if report else None) if as_json else sys.stdout
        self._section = ""
        self._rows: list[dict[str, object]] = []
        self._save(time.strftime(_HEADING, time.gmtime()), "w")

    def begin(self, section: str) -> None:
        self._section = section
        self._write(section)

    def add(self, finding: Finding) -> None:
        self._rows.append({"section": self._section, **finding._asdict()})
        lines = (_PREFIXES[finding.level] + finding.detail).splitlines() or [""]
        if finding.cure:
            lines.append(f"Cure: {finding.cure}")
        self._write(f"  {finding.name:<21} " + f"\n{'':24}".join(lines))

    def end(self, is_complete: bool = True) -> bool:
        """Gives the verdict. Returns whether caching would work."""
        levels = [row["level"] for row in self._rows]
        problems, warnings = levels.count(Level.PROBLEM), levels.count(Level.WARNING)
        verdict = f"Caching {'would not' if problems else 'will'} work here."
        if not is_complete:
            verdict = "The run was interrupted."
        self._write(f"\n{verdict} Problems: {problems}. Warnings: {warnings}.")
        if self._report:
            self._show(f"The report is in {self._report}")
        if self._as_json:
            print(json.dumps({"ok": not problems, "findings": self._rows}, indent=2))
        return not problems

    def _write(self, text: str) -> None:
        self._save(text, "a")
        self._show(text)

    def _show(self, text: str) -> None:
        if self._terminal:
            with suppress(OSError):  # the file is still wanted when the terminal has gone
                print(text, file=self._terminal, flush=True)

    def _save(self, text: str, mode: str) -> None:
        if not self._report:
            return
        try:
            # Opening a pipe could wait for ever, and a device could be someone's disk.
            if self._report.exists() and not self._report.is_file():
                raise ReportError(f"cannot write {self._report}: it is not a regular file")
            with self._report.open(mode, encoding="utf-8", errors="replace") as file:
                print(text, file=file, flush=True)
                os.fsync(file.fileno())  # a fault in the driver can take the whole host down
        except OSError as error:
            raise ReportError(f"cannot write {self._report}: {error.strerror}") from None
