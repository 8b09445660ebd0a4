"""Keys, groups and the request tracker: no torch, vLLM, I/O, threads or clock."""
