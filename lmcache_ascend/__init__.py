"""A vLLM KV connector for Ascend NPUs, built on LMCache."""

__version__ = "0.1.0"
