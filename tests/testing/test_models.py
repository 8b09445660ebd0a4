"""The tiny checkpoints."""

import json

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


@pytest.mark.parametrize(("kind", "quantization"), [("mla", "C8"), ("dense", "W4A8")])
def test_an_unknown_quantization_is_explained(tmp_path, kind, quantization):
    with pytest.raises(ValueError, match=r"choose from .*W8A8_MIX"):
        write_tiny_model(kind, tmp_path, quantization=quantization)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "quantization", "labels"),
    [
        ("mtp", "W8A8", {"W8A8"}),
        ("dense", "W8A8_MIX", {"W8A8_MIX"}),
        ("dense", "C8", {"W8A8", "C8"}),
    ],
)
def test_a_quantized_checkpoint_describes_every_weight(tiny_model, kind, quantization, labels):
    from safetensors.torch import load_file

    folder = tiny_model(kind, quantization=quantization)
    description = json.loads((folder / "quant_model_description.json").read_text())
    weights = load_file(folder / "model.safetensors")
    assert {description[name] for name in weights} == labels | {"W8A8_DYNAMIC", "FLOAT"}
    assert description.get("kv_cache_type") == ("C8" if quantization == "C8" else None)
