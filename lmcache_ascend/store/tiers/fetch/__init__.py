"""One lookup's way through the lower tiers.

fetch.py        the loop that joins the rest
locator.py      asks where the prefix is
read_plan.py    decides what to read of it
read_ahead.py   keeps the tier's threads busy with that
patience.py     says how long to wait
"""
