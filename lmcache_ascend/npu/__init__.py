"""Moves cache blocks between an NPU and the host pool."""
