"""`lmcache-ascend doctor`: checks this host, and gives a cure for each problem."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from lmcache_ascend.cli.doctor import checklist, host, inventory, launch_line, packages, probes
from lmcache_ascend.cli.doctor.findings import Finding, guarded, info, problem, scrub, warning
from lmcache_ascend.cli.doctor.options import Options, TransferConfig
from lmcache_ascend.cli.doctor.output import Output, ReportError
from lmcache_ascend.config import Settings, SettingsError, load_settings
from lmcache_ascend.config.load import pick_settings
from lmcache_ascend.config.secrets import find_secrets, secrets_on_command_line

_INTERRUPTED = 130
_MAX_TIMEOUT_SECONDS = 2_000_000  # a timer cannot be set to infinity


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given = parser.parse_args(argv)
    if given.engine_options and not given.model:
        parser.error("the engine's options need --model")
    if not 0 < given.timeout <= _MAX_TIMEOUT_SECONDS:
        parser.error(f"--timeout must be above 0 and at most {_MAX_TIMEOUT_SECONDS:,} seconds")
    secrets = [*find_secrets(os.environ), *secrets_on_command_line(argv)]
    try:
        return _examine(given, secrets, Output(given.json, given.report))
    except ReportError as error:
        print(f"lmcache-ascend doctor: {error}", file=sys.stderr)
        return 2


def _examine(given: argparse.Namespace, secrets: list[str], output: Output) -> int:
    try:
        with ExitStack() as cleanup:
            _interrupt_on_signals(cleanup)
            settings, sections = _sections(given, cleanup)
            for section, findings in sections.items():
                output.begin(section)
                # Closing a check ends its processes, if this loop is left early.
                for finding in cleanup.enter_context(closing(guarded(findings))):
                    output.add(scrub(finding, settings, secrets))
    except KeyboardInterrupt:
        output.add(problem("interrupted", "the checks stop here", "Run the doctor again."))
        output.end(is_complete=False)
        return _INTERRUPTED
    return 0 if output.end() else 1


def _interrupt_on_signals(cleanup: ExitStack) -> None:
    """Makes `kill` or a lost terminal end the running check and clean up, as Ctrl-C does."""
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` ignores SIGHUP
            signal.signal(number, signal.default_int_handler)
            cleanup.callback(signal.signal, number, signal.SIG_DFL)


def _sections(
    given: argparse.Namespace, cleanup: ExitStack
) -> tuple[Settings, dict[str, Iterator[Finding]]]:
    transfer: TransferConfig = {}
    try:
        transfer = launch_line.parse(given.kv_transfer_config)
        settings, on_settings = _read_settings(transfer)
    except SettingsError as error:
        settings, cure = Settings(), "Correct it. The checks below use the defaults."
        on_settings = iter([problem("settings", str(error), cure)])
    options = Options(
        given.device,
        given.timeout,
        transfer,
        given.model or "",
        given.engine_options,
        tries_tiers=not given.report,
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
    if given.report:
        # The inventory comes first, so that the file has it even if a check takes the host down.
        sections = {"Inventory": inventory.check(options), **sections}
        sections |= checklist.sections(settings, options, cleanup)
    return settings, sections


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend doctor",
        description="Check this host, in the environment that the engine will have. Prints no "
        "secret, and exits with 1 if caching would not work.",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also run a small engine and a short benchmark, and write everything to this file",
    )
    parser.add_argument("--device", type=int, default=0, help="the NPU to try (default: 0)")
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="for each finding on the engine, the model, the device and the store (default: 300); "
        f"the steps of --report get {checklist.TIMEOUT_FACTOR} times as long",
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
    settings = pick_settings(("copier", "copy_cores", "prefill_only", "extra_config"), extra_config)
    return settings, iter([info("settings", "LMCache reads them, and no host store is used")])


def _check_settings(settings: Settings) -> Iterator[Finding]:
    for name, value in settings.shown().items():
        yield info(name, f"{value} ({settings.sources.get(name, 'default')})")
    for note in settings.notes:
        yield warning("note", note, "Change or remove the setting.")
    if not (settings.local_cpu or settings.has_lower_tier):
        yield problem("tiers", "none", "Switch local_cpu on, or set local_disk or remote_url.")
