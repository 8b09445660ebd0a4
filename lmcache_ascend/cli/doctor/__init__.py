"""`lmcache-ascend doctor`: what a maintainer asks for first, with a cure for each problem."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from lmcache_ascend.cli.doctor import host, packages, probes
from lmcache_ascend.cli.doctor.findings import Finding, guarded, info, problem, scrub, warning
from lmcache_ascend.config import Settings, SettingsError, load_settings

_MARKS = {"info": "", "warning": "WARNING: ", "problem": "PROBLEM: "}


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    wrong = None
    try:
        settings = load_settings(_extra_config(options.kv_transfer_config))
    except SettingsError as error:
        settings, wrong = Settings(), error

    sections = {
        "Host": host.machine(),
        "Memory": host.memory(settings),
        "Packages": packages.check(),
        "Settings": _settings(settings, wrong),
        "Engine": probes.run("engine", settings, options),
        "Device": probes.run("device", settings, options),
        "Store": probes.run("store", settings, options),
        "CANN's log": host.logged_errors(),
    }
    report: list[dict[str, Any]] = []
    for section, findings in sections.items():
        if not options.json:
            print(section, flush=True)
        for finding in guarded(findings):
            finding = scrub(finding, settings)
            report.append({"section": section, **finding._asdict()})
            if not options.json:
                _print(finding)

    problems, warnings = (sum(row["level"] == n for row in report) for n in ("problem", "warning"))
    if options.json:
        json.dump({"ok": not problems, "findings": report}, sys.stdout, indent=2)
        print()
    else:
        verdict = "would not work" if problems else "will work"
        print(f"\nCaching {verdict} here. Problems: {problems}. Warnings: {warnings}.")
    return 1 if problems else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend doctor",
        description="Check this host, in the environment that the engine will have. Prints no "
        "secret, and exits with 1 if caching would not work.",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--device", type=int, default=0, help="the NPU to try (default: 0)")
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="for each of the engine, the device and the store (default: 300)",
    )
    parser.add_argument(
        "--kv-transfer-config", metavar="JSON", help="the engine's, if it holds settings"
    )
    return parser


def _extra_config(launch_line: str | None) -> dict[str, Any]:
    try:
        config = json.loads(launch_line or "{}")
        for child in (config.get("kv_connector_extra_config") or {}).get("connectors", ()):
            if child.get("kv_connector", "").startswith("LMCacheAscend"):
                config = child
        return dict(config.get("kv_connector_extra_config") or {})
    except (ValueError, TypeError, AttributeError):
        raise SettingsError(
            "--kv-transfer-config is not the JSON object that vLLM takes."
        ) from None


def _settings(settings: Settings, wrong: SettingsError | None) -> Iterator[Finding]:
    if wrong:
        yield problem("settings", str(wrong), "Correct it. The checks below use the defaults.")
        return
    for name, value in settings.shown().items():
        yield info(name, f"{value} ({settings.sources.get(name, 'default')})")
    for note in settings.notes:
        yield warning("note", note, "Change or remove the setting.")
    has_tier = settings.local_disk or settings.remote_url or settings.l2_adapters
    if not (settings.local_cpu or has_tier):
        yield problem("tiers", "none", "Switch local_cpu on, or set local_disk or remote_url.")


def _print(finding: Finding) -> None:
    lines = (_MARKS[finding.level] + finding.detail).splitlines() or [""]
    if finding.cure:
        lines.append(f"Cure: {finding.cure}")
    print(f"  {finding.name:<21} " + f"\n{'':24}".join(lines), flush=True)
