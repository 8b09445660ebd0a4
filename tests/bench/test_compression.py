import pytest


@pytest.mark.slow
def test_a_pretrained_model_s_kv_shrinks_by_the_target_and_comes_back():
    """Downloads the model."""
    from lmcache_ascend.bench.compression import compression

    size, *speeds = compression(quick=True)
    assert size.ratio >= 1.4
    assert [speed.ratio for speed in speeds] == pytest.approx([1 - 1 / size.ratio] * 2)
