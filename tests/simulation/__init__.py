"""Deterministic simulation: the real scheduler, connector and store's logic, run from one seed.

    scenario    what a seed decides: the engine's shape, and which faults may strike
    clock       simulated time, and the events that are due in it
    hosts       each host's store, and the connections to it
    tiers       the lower tiers below a store, and their threads
    ranks       each rank's transfer thread, and the pace of its device
    clients     requests that share prefixes, and their cancels
    faults      what goes wrong
    checks      what must hold after each step, and whenever the engine is at rest
    forgetting  that purged and expired KV is never loaded, and leaves
    simulation  the loop that joins them

Only `scenario`, `clock` and the command line may be imported before the fake NPU is active.
"""
