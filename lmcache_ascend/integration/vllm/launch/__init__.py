"""What naming the connector on the launch line does to the engine, and whether that is safe.

`line.py` gathers the facts about an engine, `effects.py` and `conditions.py` say what upstream does
to such an engine, `prefills.py` where it mishandles a hit, and `verdict.py` decides what follows.
"""
