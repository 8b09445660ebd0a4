"""Copies KV blocks between an NPU's caches and the host pool. Knows torch and ACL, but no engine.

A load or a save goes through three modules:

- connector.py is the entry. It checks the copies and picks the queue.
- streams.py queues the work on copy streams and follows it to its end.
- kernel.py launches the AscendC kernel, which gathers or scatters the blocks.

The others support those: planes.py describes a cache's memory, pool.py maps the host pool,
batches.py splits copies to fit a staging buffer, torch_copier.py stands in for the kernel, acl.py
calls Ascend's runtime, and build.py compiles.

At start-up, routes.py lists the routes and copiers that this host may try, canary.py launches the
kernel where a fault does no harm, and probe.py takes the first pair that returns every byte.

mover.py uses the same copiers to reorder blocks on the device, for LMCache's objects.
"""
