import hashlib
import struct
from array import array

import pytest

from lmcache_ascend.core.keys import EmbeddedItem, Inputs, KeyChain, digest, root_key

ROOT = root_key(b"model", 4, 0)
TOKENS = list(range(100, 117))


def keys(tokens=TOKENS, root=ROOT, lookahead=0, **inputs):
    chain = KeyChain(root, Inputs(**inputs), 4, lookahead)
    return chain.keys(tokens, 0, chain.num_chunks(len(tokens)))


def shared(a, b):
    return [x == y for x, y in zip(a, b, strict=True)]


def test_keys_are_pinned():
    """Stored objects are found by these, in every later release and on every machine."""
    assert ROOT.hex() == "1257de40168b5d154fe4df957386011f5fb7b87f8b58930e0feea40d3b4fec6a"
    assert keys()[3].hex() == "7814b94d17c8b5a57eb3663ebd684d2719cd0a6402cdae37572d36aaeb52db6d"
    assert (
        keys(head=b"salt", items=(EmbeddedItem(5, 6, b"image"),), lookahead=1)[3].hex()
        == "740552e9ddeacbb36f3935ab57519a7a54f853aa44e43920b748e0bf0bf3e0c3"
    )


def test_a_link_is_sha256_of_the_last_key_and_little_endian_tokens():
    first, second = keys()[:2]
    assert second == hashlib.sha256(first + struct.pack("<4i", *TOKENS[4:8])).digest()


def test_a_token_buffer_gives_the_keys_of_a_list_and_can_still_grow():
    buffer = array("i", TOKENS)
    assert keys(buffer) == keys()
    buffer.append(1)


def test_keys_computed_piecemeal_are_the_same():
    chain = KeyChain(ROOT, Inputs(), 4, 1)
    assert [chain.keys(TOKENS, i, i + 1)[0] for i in range(4)] == keys(lookahead=1)


def test_a_token_changes_its_chunk_and_all_later_ones():
    assert shared(keys(), keys([*TOKENS[:8], -1, *TOKENS[9:]])) == [True, True, False, False]


def test_with_a_drafter_a_token_changes_the_chunk_before_it_too():
    changed = [*TOKENS[:8], 7, *TOKENS[9:]]
    assert shared(keys(lookahead=1), keys(changed, lookahead=1)) == [True, False, False, False]
    assert len(keys(TOKENS[:16], lookahead=1)) == 3


@pytest.mark.parametrize(
    "other", [EmbeddedItem(5, 6, b"dog"), EmbeddedItem(6, 6, b"cat"), EmbeddedItem(5, 7, b"cat")]
)
def test_an_item_counts_by_content_and_position_from_its_first_chunk_on(other):
    cat = keys(items=(EmbeddedItem(5, 6, b"cat"),))
    assert cat == keys(items=(EmbeddedItem(5, 6, b"cat"),))
    assert shared(cat, keys(items=(other,))) == [True, False, False, False]


@pytest.mark.parametrize(
    "change", [{"head": b"salt"}, {"root": root_key(b"other", 4, 0)}], ids=["head", "model"]
)
def test_the_head_and_the_model_change_every_key(change):
    assert not any(shared(keys(), keys(**change)))


def test_nothing_past_the_limit_has_a_key():
    assert keys(limit=11) == keys()[:2]
    assert keys(limit=0) == []


def test_parts_do_not_run_together():
    assert digest(b"ab", b"c") != digest(b"a", b"bc")
