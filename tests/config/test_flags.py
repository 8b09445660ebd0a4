import pytest
from pydantic import TypeAdapter

from lmcache_ascend.config import is_true, load_settings


@pytest.mark.parametrize(
    "word", ["True", "1", "yes", "ON", "y", "t", "False", "0", "no", "OFF", "n", "f", True, 0]
)
def test_a_word_means_to_every_reader_what_it_means_to_vllm_ascend(word):
    meaning = TypeAdapter(bool).validate_python(word)
    assert is_true(word) is meaning
    assert load_settings({"strict": word}, {}).strict is meaning
    assert bool(load_settings({"use_layerwise": word}, {}).notes) is meaning


def test_the_lenient_reader_takes_anything():
    assert not any(map(is_true, [None, "", " ", " off\n", [], 0.0]))
    assert all(map(is_true, ["please", 2, [0]]))
