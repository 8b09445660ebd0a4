"""The probe of a model under the launch line. It builds vLLM's configuration, and no engine."""

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic import ValidationError

from lmcache_ascend.cli.doctor.findings import Finding, describe, info, problem, warning
from lmcache_ascend.cli.doctor.options import Options, TransferConfig
from lmcache_ascend.config import Settings
from lmcache_ascend.integration.vllm import plugin

if TYPE_CHECKING:
    from vllm import EngineArgs

CURE = "Check --model and the engine's options: `vllm serve` would stop at the same point."


def check(settings: Settings, options: Options) -> Iterator[Finding]:
    from lmcache_ascend.integration.vllm.compat import releases
    from lmcache_ascend.integration.vllm.launch import verdict
    from lmcache_ascend.integration.vllm.launch.line import Launch

    transfer = options.transfer_config
    if "kv_connector" not in transfer:
        role = releases.installed_release().usual_role.value
        usual = {"kv_connector": plugin.NAME, "kv_role": role}
        transfer = usual | transfer
    line = ["--model", options.model, "--kv-transfer-config", json.dumps(transfer)]
    try:
        arguments, others = _parse([*line, *options.engine_options])
        # Only the options' names are shown, since a value may be an API key.
        if names := [word.partition("=")[0] for word in others if word.startswith("--")]:
            yield info("not checked", " ".join(names))
        launch = Launch.of(arguments.create_engine_config(), settings)
        verdict.check(launch)
    except Exception as error:
        yield from map(_problem, _causes(error))
        return
    yield info("model", f"{options.model}, {launch.model_type}, as {launch.role}")
    findings = [warning(w.name, w.problem, w.cure) for w in verdict.warnings(launch)]
    if cause := verdict.reason_not_to_cache(launch):
        findings.append(problem(cause.name, f"Caching would be off: {cause.problem}", cause.cure))
    yield from findings or [info("side effects", "none known")]


def check_transfer_config(transfer: TransferConfig) -> Iterator[Finding]:
    """Lets vLLM parse --kv-transfer-config, which finds a misspelt key or policy."""
    from vllm.config import KVTransferConfig

    try:
        KVTransferConfig(**transfer)
    except (TypeError, ValueError) as error:
        detail = "\n".join(map(str, _causes(error)))
        yield problem("launch line", f"vLLM refuses it: {detail}", "Correct --kv-transfer-config.")


def _parse(line: list[str]) -> tuple["EngineArgs", list[str]]:
    """Returns the engine's options, and the words left over, such as the server's options."""
    from vllm.engine import arg_utils

    class Parser(arg_utils.FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise ValueError(message)

        def parse_known_args(self, *arguments: Any) -> tuple[argparse.Namespace, list[str]]:
            known, unknown = super().parse_known_args(*arguments)
            others.extend(unknown)
            return known, []

    # Only `parse_args` reads dotted options and underscores, and it refuses unknown words.
    others: list[str] = []
    parsed = arg_utils.EngineArgs.add_cli_args(Parser()).parse_args(line)
    return arg_utils.EngineArgs.from_cli_args(parsed), others


def _causes(error: Exception) -> list[Exception]:
    """Unwraps pydantic's error, whose own text quotes all of the input, secrets included."""
    if not isinstance(error, ValidationError):
        return [error]
    return [
        each.get("ctx", {}).get("error")
        or ValueError(" ".join([*map(str, each["loc"]), each["msg"]]))
        for each in error.errors()
    ]


def _problem(error: Exception) -> Finding:
    from lmcache_ascend.integration.vllm.launch import verdict

    if error.args and isinstance(reason := error.args[0], verdict.Concern):
        return problem(reason.name, f"{reason.problem} Start-up would stop.", reason.cure)
    return problem("model", describe(error), CURE)
