"""`lmcache-ascend simulate -- COMMAND...` runs a command and its subprocesses on the fake NPU."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from lmcache_ascend.testing import simulation


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lmcache-ascend simulate",
        usage="%(prog)s [-h] [--chip {a2,a3}] [--devices N] -- COMMAND...",
        description="Run a command, and every process that it starts, on the fake NPU.",
    )
    parser.add_argument("--chip", choices=simulation.CHIPS, default="a2", help="default: a2")
    parser.add_argument("--devices", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name the command to run, after --")
    try:
        environment = simulation.environment(options.chip, options.devices)
    except simulation.SimulationError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    # This interpreter's folder comes first, so `vllm` is found with no environment activated.
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    # Python ignores SIGPIPE and SIGXFSZ, and the command would inherit that.
    ignored = {
        number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)
    }
    try:
        # The command takes this process's place, so its signals and exit status are its own.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        for number, handler in ignored.items():
            signal.signal(number, handler)
        print(f"{parser.prog}: {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
