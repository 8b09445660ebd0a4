"""What LMCache's own engine and server need to run on an NPU.

Both keep KV in LMCache's byte order, which paged_cache.py writes and reads with our kernel.
npu_connector.py serves the engine, and device_ops.py the server.
"""
