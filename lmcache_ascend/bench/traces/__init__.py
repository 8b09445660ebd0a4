"""`lmcache-ascend bench --trace`: how many prompt tokens of a trace each cache would save.

`trace` reads the requests. `replay` runs them through real engines, which is slow, and `sweep`
through the caches' logic alone, which is fast. `curve` checks the store's own predictions against
the sweep. docs/traces.md gives the method.
"""
