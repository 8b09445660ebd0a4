"""Text as the commands read and print it."""

import argparse
import textwrap

_TIME_UNITS = ("d", 86400), ("h", 3600), ("min", 60)


def not_empty(value: str) -> str:
    """An option's type. A script's unset variable must not stand for everyone."""
    if not value:
        raise argparse.ArgumentTypeError("it is empty")
    return value


def size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >> 30 else f"{nbytes / 2**20:.1f} MiB"


def duration(seconds: float) -> str:
    unit, length = next((each for each in _TIME_UNITS if seconds >= 2 * each[1]), ("s", 1))
    return f"{round(seconds / length, 1):g} {unit}"


def speed(bytes_per_second: float | None) -> str:
    return f" at {bytes_per_second / 1e9:.3g} GB/s" if bytes_per_second else ""


def bullet(text: str) -> str:
    return textwrap.fill(
        text,
        width=100,
        initial_indent="  - ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
