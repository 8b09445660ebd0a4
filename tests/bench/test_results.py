import pytest

from lmcache_ascend.bench.results import Invalid, compare, interleave, table


def test_a_cost_is_set_beside_the_cheapest_baseline():
    result = compare("x", "ms", [1, 2, 90], {"slow": [8, 9, 10], "fast": [3, 3, 50]}, at_most=0.5)
    assert (result.ours, result.baseline, result.baseline_name) == (2, 3, "fast")
    assert result.met is False
    assert "MISSED" in table([result])


@pytest.mark.parametrize("target, met", [(None, None), (0.5, True), (0.51, False)])
def test_a_rate_is_set_beside_the_fastest_baseline(target, met):
    result = compare("x", "GB/s", [2], {"slow": [1], "fast": [4]}, at_least=target).as_json()
    assert (result["ratio"], result["target"], result["met"]) == (0.5, target, met)


def test_a_target_of_zero_is_a_target():
    assert compare("x", "", [0], {"one": [1]}, at_most=0).met is True
    assert compare("x", "", [0.001], {"one": [1]}, at_most=0).met is False


def test_a_baseline_that_measured_nothing_gives_no_figure():
    with pytest.raises(Invalid, match="idle"):
        compare("x", "ms", [1], {"idle": [0]})


def test_trials_take_turns_to_go_first_and_the_warm_up_does_not_count():
    order = []
    trials = {name: lambda n, name=name: order.append(name) or n for name in "ab"}
    assert interleave(trials, rounds=2) == {"a": [1, 2], "b": [1, 2]}
    assert "".join(order) == "abbaab"


def test_a_released_name_stays_in_the_json_and_is_printed_plainly():
    result = compare("Disk, beside the rival", "GB/s", [2], {"files": [1]})
    assert result.as_json()["name"] == "Disk, beside the rival"
    assert "Disk, beside OffloadingConnector" in table([result])
