"""Runs seeds from the command line, and shows whether time and memory stay flat."""

import argparse
import gc
import os
import sys
import time
import traceback
from collections import Counter

from lmcache_ascend import testing
from tests.simulation.scenario import Scenario

_SAMPLES = 10


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=_seeds, help="such as 7, or 100-199")
    parser.add_argument("--requests", type=int, default=500, help="for each seed")
    parser.add_argument("--profile", action="store_true", help="print costs as each run goes")
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")
    testing.activate()
    from tests.simulation.simulation import Simulation

    seen, failed = Counter(), []
    for seed in (seed for seeds in arguments.seeds for seed in seeds):
        try:
            with Simulation(Scenario.of(seed)) as simulation:
                run = _profile if arguments.profile else Simulation.run
                run(simulation, arguments.requests)
        except Exception:
            failed.append(seed)
            traceback.print_exc(file=sys.stdout)
        else:
            seen += simulation.seen
            print(f"seed {seed}: trace {simulation.trace.hexdigest()[:16]}", flush=True)
    for name, count in sorted(seen.items()):
        print(f"{count:>10,} {name}")
    return f"These seeds failed: {failed}" if failed else 0


def _profile(simulation, requests):
    print(simulation.scenario)
    print("requests  CPU us/step  resident MiB  Python objects")
    for _ in range(_SAMPLES):
        start, steps = time.process_time(), simulation.seen["steps"]
        simulation.run(requests // _SAMPLES)
        per_step = (time.process_time() - start) / (simulation.seen["steps"] - steps)
        gc.collect()
        with open("/proc/self/statm") as memory:
            resident = int(memory.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        print(
            f"{simulation.seen['requests']:>8} {per_step * 1e6:>12.0f} {resident / 2**20:>13.1f} "
            f"{len(gc.get_objects()):>15}",
            flush=True,
        )


def _seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


if __name__ == "__main__":
    sys.exit(main())
