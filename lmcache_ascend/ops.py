"""LMCache imports this module wherever it sees an NPU, and adopts every public name in it.

Its storage manager needs none, so this stays empty.
"""
