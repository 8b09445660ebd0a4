import pytest

from lmcache_ascend.core.groups import Chunking, Group, Retention
from lmcache_ascend.core.keys import Inputs, KeyChain
from lmcache_ascend.core.saving import Saver

FULL = Group(4)
WINDOW = Group(4, Retention.WINDOW, window=8)
STATE = Group(8, Retention.SNAPSHOT)


def saver_for(groups, tokens, stored=0, wanted_points=()):
    chunking = Chunking.of(groups, 8)
    tables = [range(1000 * (i + 1), 1000 * (i + 1) + 500) for i in range(len(groups))]
    return Saver(
        chunking, KeyChain(b"", Inputs(), chunking.tokens), tokens, tables, stored, wanted_points
    )


def of_group(save, group):
    return {each.chunk + 1: list(each.block_ids) for each in save if each.group == group}


@pytest.mark.parametrize(
    ("groups", "wanted", "tokens"),
    [
        ([Group(128)], 256, 256),
        ([Group(128)], 200, 256),
        ([Group(128), Group(4096), Group(2, Retention.WINDOW, 8)], 256, 4096),
        ([Group(384), Group(384, Retention.SNAPSHOT)], 1024, 384),
        ([Group(128), Group(100, Retention.NONE)], 256, 256),
    ],
)
def test_a_chunk_ends_where_every_stored_group_can_resume(groups, wanted, tokens):
    assert Chunking.of(groups, wanted).tokens == tokens


def test_each_chunk_is_given_once_in_the_step_that_completes_it():
    saver = saver_for([FULL], list(range(30)))
    first, second = saver.collect(0, 12, None), saver.collect(12, 18, None)
    assert of_group(first, 0) == {1: [1000, 1001]}
    assert of_group(second, 0) == {2: [1002, 1003], 3: [1004, 1005]}
    assert [each.previous_key for each in first + second] == [b"", first[0].key, second[0].key]
    assert saver.collect(12, 18, None) == []


def test_drafts_and_placeholders_are_not_saved_until_confirmed():
    tokens = list(range(7))
    saver = saver_for([FULL], tokens)
    assert saver.collect(6, 3, None) == []
    tokens.append(7)
    assert of_group(saver.collect(7, 3, None), 0) == {1: [1000, 1001]}


def test_a_long_prompt_keeps_few_resume_points():
    saver = saver_for([FULL, WINDOW], list(range(803)), wanted_points=[21])
    points = of_group(saver.collect(0, 803, None), 1)
    assert list(points) == [1, 2, 4, 8, 16, 21, 42, 84, 100]
    assert points[100] == [2198, 2199]


def test_decoding_keeps_a_resume_point_for_each_window():
    tokens = list(range(9))
    saver = saver_for([FULL, Group(4, Retention.WINDOW, window=16)], tokens)
    save = saver.collect(0, 9, None)
    for computed in range(9, 60):
        tokens.append(0)
        save += saver.collect(computed, 1, None)
    assert list(of_group(save, 1)) == [1, 2, 4, 6]
    assert of_group(saver.collect_last(), 1) == {7: [2010, 2011, 2012, 2013]}


@pytest.mark.parametrize(("computed", "kept"), [(18, True), (19, False)])
def test_a_window_is_not_saved_from_blocks_that_vllm_has_taken_back(computed, kept):
    saver = saver_for([FULL, WINDOW], list(range(20)), stored=1)
    assert (2 in of_group(saver.collect(computed, 1, None), 1)) == kept


def test_a_snapshot_is_saved_only_if_offered_and_still_held():
    saver = saver_for([FULL, STATE], list(range(40)))
    for block_id, boundary in (71, 8), (72, 12), (73, 32):
        saver.offer_snapshot(1, block_id, boundary)
    save = saver.collect(0, 32, [list(range(1, 9)), [0, 72, 0, 73]])
    assert of_group(save, 1) == {4: [73]}


def decoding_saver():
    """Has computed 23 tokens, and sampled the 24th, with which a block ends."""
    tokens = list(range(23))
    saver = saver_for([FULL, STATE], tokens, stored=2, wanted_points=[3])
    tokens.append(0)
    return saver, tokens


def test_a_step_with_drafts_leaves_its_state_only_for_the_next_step():
    saver, tokens = decoding_saver()
    assert saver.collect(23, 3, None) == []
    tokens += [0, 0, 0]
    assert of_group(saver.collect(26, 3, None), 1) == {3: [2002]}


def test_a_freed_state_is_not_saved_once_its_block_is_reused():
    saver, tokens = decoding_saver()
    saver.collect(23, 3, None)
    tokens += [0, 0, 0]
    saver.resume_points.forget({2002})
    assert of_group(saver.collect(26, 3, None), 1) == {}
    assert saver.collect_last() == []


@pytest.mark.parametrize(("sampled", "groups"), [(0, []), (1, [0, 1])])
def test_the_last_point_needs_its_last_token_computed(sampled, groups):
    saver, tokens = decoding_saver()
    saver.collect(23, 3, None)
    tokens += [0] * sampled
    assert [each.group for each in saver.collect_last()] == groups


def test_without_offers_a_snapshot_exists_where_a_step_ends():
    saver = saver_for([FULL, STATE], list(range(43)))
    save = saver.collect(0, 16, None) + saver.collect(16, 27, None)
    assert of_group(save, 1) == {2: [2001]}
