"""The vLLM connector. No other product code imports vLLM."""
