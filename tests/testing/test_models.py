"""The tiny checkpoints."""

import pytest

from lmcache_ascend.testing.models import KINDS, VOCAB_SIZE, write_tiny_model


def test_an_unknown_kind_is_explained(tmp_path):
    with pytest.raises(ValueError, match=r"choose from .*dense"):
        write_tiny_model("sparse", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_seed_alone_decides_the_weights(kind, tmp_path):
    first, again, other = (
        (write_tiny_model(kind, tmp_path / str(i), seed=seed) / "model.safetensors").read_bytes()
        for i, seed in enumerate([1, 1, 2])
    )
    assert first == again != other


@pytest.mark.slow
def test_the_tokenizer_writes_any_text_and_reads_any_token(tiny_model):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model("dense"))
    text = "Tabs\tand 昇腾, too."
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert len(tokenizer) == VOCAB_SIZE
