"""LMCache imports this module wherever it sees an NPU, and adopts every public name in it.

Its storage adapters need none, so this stays empty.
"""
