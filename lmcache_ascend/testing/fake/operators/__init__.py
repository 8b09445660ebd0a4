"""The vendor's operators that vllm-ascend calls, written as plain torch on the host.

Each takes only the arguments that it honours, so an unsupported use fails instead of computing
something else. vllm-ascend probes for operators with `hasattr`, so a missing one stays missing.
"""
