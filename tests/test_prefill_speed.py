import pytest

from lmcache_ascend.transfer.prefill_speed import PrefillSpeed


def measured(steps, in_flight=1):
    """Takes each step's tokens by request, and its time. A step is planned when there is room."""
    speed, ends = PrefillSpeed(in_flight), [0.0] * in_flight
    for tokens, seconds in [*steps, *[({}, 0.0)] * in_flight]:
        speed.add_step(tokens, ends[-in_flight])
        ends.append(ends[-1] + seconds)
    return speed.seconds_for(1000)


PREFILL, DECODE = ({"a": 2000}, 0.2), (dict.fromkeys(map(str, range(256)), 1), 0.05)


@pytest.mark.parametrize("in_flight", [1, 2, 4])
@pytest.mark.parametrize("count", [1, 2, 30])
def test_steps_in_flight_do_not_change_the_speed(in_flight, count):
    assert measured([PREFILL] * count, in_flight) == pytest.approx(0.1)


def test_the_speed_follows_the_engine():
    assert measured([PREFILL] * 50 + [({"a": 1500}, 0.3)] * 10) == pytest.approx(0.2)


def test_decoding_says_nothing_of_prefill():
    assert measured([DECODE] * 20) == 0
    assert measured([PREFILL, *[DECODE] * 100]) == pytest.approx(0.1)


def test_a_compilation_and_short_prompts_are_outweighed():
    steps = [({"a": 2000}, 60.0), PREFILL, PREFILL, *[({"b": 100}, 0.04)] * 100]
    assert measured(steps) == pytest.approx(0.1)
