"""Estimates the hit rate that this store's traffic would have had with other sizes.

A sample of the chunks goes through a miniature of each size. The difference between two miniatures
is then added to the hit rate that the engines have reported. docs/eviction.md gives the errors.
"""

from lmcache_ascend.store.curve.curves import Curves

__all__ = ["Curves"]
