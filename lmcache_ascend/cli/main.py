"""Dispatches `lmcache-ascend COMMAND` to the module of that name."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from lmcache_ascend import __version__

# Each module has `main(argv) -> int`, and is imported only when named: some are heavy.
COMMANDS = {
    "demo": "answer a long prompt twice, the second time from the cache",
    "doctor": "check this host, say how to cure what is wrong, and write a report",
    "status": "show the live store, and why hits are low",
    "clear": "remove all cached KV, or one tenant's or model's",
    "warm": "send a file of prompts to a server, so that they are stored",
    "store": "run the host store in the foreground",
    "prepare": "install vLLM and LMCache for the fake NPU, in a virtual environment",
    "simulate": "run a command on the fake NPU",
    "bench": "measure the connector beside vLLM's OffloadingConnector",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="lmcache-ascend")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    return int(importlib.import_module(f"lmcache_ascend.cli.{command}").main(argv[1:]))
