"""`LMCacheAscendEngineConnector`, which keeps KV in LMCache's engine and not in the host store.

It shares the default connector's tracker, identity code and copiers. connector.py has vLLM's hooks,
which go to scheduler.py and worker.py. config.py reads LMCache's configuration, keys.py makes its
chunk hashes, layers.py arranges the cache for its objects, and services.py starts its services.
"""
