"""Lookups, loads and saves in flight, for any engine. Nothing here imports vLLM."""
