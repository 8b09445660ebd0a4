"""The differences between releases of vLLM and vllm-ascend, so that other code need not ask.

`releases.py` has the table of releases, and `fields.py` the one way to read an attribute that not
every release has. Each other module answers questions about one kind of vLLM's objects.
"""
