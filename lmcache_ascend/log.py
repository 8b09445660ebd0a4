"""The package's loggers."""

import logging

PREFIX = "[lmcache-ascend] "


def get_logger(name: str) -> logging.Logger:
    """A child of vLLM's logger, so that inside an engine our lines follow its level and format."""
    logger = logging.getLogger(f"vllm.{name}")
    logger.addFilter(_add_prefix)
    return logger


def _add_prefix(record: logging.LogRecord) -> bool:
    """Starts each line with the package's name, which vLLM's log format does not show."""
    lines = record.getMessage().splitlines()
    record.msg, record.args = "\n".join(PREFIX + line for line in lines), ()
    return True
