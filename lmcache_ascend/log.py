"""The package's loggers."""

import logging


def get_logger(name: str) -> logging.Logger:
    """A child of vLLM's logger, so that inside an engine our lines follow its level and format."""
    return logging.getLogger(f"vllm.{name}")
