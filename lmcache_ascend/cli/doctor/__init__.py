"""`lmcache-ascend doctor`: checks this host, and gives a cure for each problem."""

import argparse
import json
from collections.abc import Iterator, Sequence

from lmcache_ascend.cli.doctor import host, launch_line, packages, probes
from lmcache_ascend.cli.doctor.findings import (
    Finding,
    Level,
    guarded,
    info,
    problem,
    scrub,
    warning,
)
from lmcache_ascend.cli.doctor.options import Options, TransferConfig
from lmcache_ascend.config import Settings, SettingsError, load_settings
from lmcache_ascend.config.load import pick_settings

_PREFIXES = {Level.INFO: "", Level.WARNING: "WARNING: ", Level.PROBLEM: "PROBLEM: "}


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given = parser.parse_args(argv)
    if given.engine_options and not given.model:
        parser.error("the engine's options need --model")
    transfer: TransferConfig = {}
    try:
        transfer = launch_line.parse(given.kv_transfer_config)
        settings, on_settings = _read_settings(transfer)
    except SettingsError as error:
        settings, cure = Settings(), "Correct it. The checks below use the defaults."
        on_settings = iter([problem("settings", str(error), cure)])
    options = Options(
        given.device, given.timeout, transfer, given.model or "", given.engine_options
    )

    # Each check is a generator, so it runs only when the report reaches its section.
    sections = {
        "Host": host.machine(),
        "Memory": host.memory(settings),
        "Packages": packages.check(),
        "Settings": on_settings,
        "Launch line": launch_line.check(transfer),
        "Engine": probes.run("engine", settings, options),
        **({"Model": probes.run("model", settings, options)} if options.model else {}),
        "Device": probes.run("device", settings, options),
        "Store": probes.run("store", settings, options),
        "CANN's log": host.logged_errors(),
    }
    if not launch_line.uses_host_store(transfer):
        del sections["Memory"], sections["Store"]
    return 0 if _report(sections, settings, given.json) else 1


def _report(sections: dict[str, Iterator[Finding]], settings: Settings, as_json: bool) -> bool:
    """Runs the checks and prints their findings. Returns whether caching would work."""
    rows = []
    for section, findings in sections.items():
        if not as_json:
            print(section, flush=True)
        for finding in guarded(findings):
            finding = scrub(finding, settings)
            rows.append({"section": section, **finding._asdict()})
            if not as_json:
                _print(finding)

    levels = [row["level"] for row in rows]
    problems, warnings = levels.count(Level.PROBLEM), levels.count(Level.WARNING)
    if as_json:
        print(json.dumps({"ok": not problems, "findings": rows}, indent=2))
    else:
        verdict = "would not work" if problems else "will work"
        print(f"\nCaching {verdict} here. Problems: {problems}. Warnings: {warnings}.")
    return not problems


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
        help="for each check of the engine, the model, the device and the store (default: 300)",
    )
    parser.add_argument(
        "--kv-transfer-config",
        metavar="JSON",
        help="as given to vLLM: its connector, role and settings are checked",
    )
    parser.add_argument(
        "--model",
        help="as given to vLLM: checks the launch line against this model, and loads no weights",
    )
    parser.add_argument(
        "engine_options",
        nargs="*",
        metavar="-- OPTION",
        help="with --model, further options of the engine, such as --pipeline-parallel-size 2",
    )
    return parser


def _read_settings(transfer: TransferConfig) -> tuple[Settings, Iterator[Finding]]:
    """The settings for the other checks, and the findings on them. Raises SettingsError."""
    extra_config = launch_line.extra_config(transfer)
    if launch_line.uses_host_store(transfer):
        settings = load_settings(extra_config)
        return settings, _check_settings(settings)
    # `extra_config` is read for its secrets, which the report must hide.
    settings = pick_settings(("copier", "prefill_only", "extra_config"), extra_config)
    return settings, iter([info("settings", "LMCache reads them, and no host store is used")])


def _check_settings(settings: Settings) -> Iterator[Finding]:
    for name, value in settings.shown().items():
        yield info(name, f"{value} ({settings.sources.get(name, 'default')})")
    for note in settings.notes:
        yield warning("note", note, "Change or remove the setting.")
    if not (settings.local_cpu or settings.has_lower_tier):
        yield problem("tiers", "none", "Switch local_cpu on, or set local_disk or remote_url.")


def _print(finding: Finding) -> None:
    lines = (_PREFIXES[finding.level] + finding.detail).splitlines() or [""]
    if finding.cure:
        lines.append(f"Cure: {finding.cure}")
    print(f"  {finding.name:<21} " + f"\n{'':24}".join(lines), flush=True)
