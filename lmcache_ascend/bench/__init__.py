"""`lmcache-ascend bench`: measures this connector beside vLLM's OffloadingConnector.

Each part of the benchmark is a function that takes `quick` and yields `Result`s, and cli/bench.py
lists them. Most run on a `MeteredEngine`: vLLM's engine loop and a connector, with no model.
"""
