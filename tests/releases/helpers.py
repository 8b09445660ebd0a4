import pytest

from lmcache_ascend.testing.rig import prompt
from lmcache_ascend.testing.rig.compat import since
from lmcache_ascend.testing.store import wait_until

LONG = prompt(1000)
HIT = 768  # its whole chunks


def each(schedulers):
    return pytest.mark.parametrize("scheduler", schedulers, ids=str)


def needs(version, what):
    return pytest.mark.skipif(not since(version), reason=f"{what} came with {version}")


def eventually(condition):
    return wait_until(condition, "the condition", 30)


def warm(rig, tokens=LONG, **options):
    """Leaves the prompt in the store, and nowhere on the device."""
    rig.generate(tokens, **options)
    rig.forget()
    return rig


def next_turn(request):
    return request.prompt + request.output + prompt(10, seed=99)


def offers(calls):
    return [call.result for call in calls if call.hook == "get_num_new_matched_tokens"]


def completions(calls, kind):
    """(rank, request id) for each report of "finished_recving" or "finished_sending"."""
    reports = []
    for call in calls:
        if call.hook == "get_finished":
            ids = call.result[kind == "finished_recving"]
        elif call.hook == "get_transfer_results":
            ids = getattr(call.result, kind)
        else:
            continue
        reports += [(call.rank, request_id) for request_id in ids or ()]
    return sorted(reports)


def park(rig, npu, tokens=LONG):
    """Adds a request, and leaves it waiting for a load that the device does not get on with."""
    npu.set(patience=2**40)
    request = rig.add(tokens, 2)
    rig.run(until=lambda: request.restored)
    for _ in range(3):
        rig.step()
    return request
