import pytest

from tests.integration.vllm.identity import checkpoints


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def engine_config(model_folder):
    """Makes a VllmConfig as `vllm serve` would from these options."""
    from vllm.engine.arg_utils import EngineArgs

    def make(model=model_folder, **options):
        defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 2048}
        return EngineArgs(model=str(model), **defaults | options).create_engine_config()

    return make


@pytest.fixture
def warnings(caplog):
    """Our warnings so far. vLLM's logger does not pass records on to pytest's handler."""
    from lmcache_ascend.log import get_logger

    logger = get_logger("lmcache_ascend")
    logger.addHandler(caplog.handler)
    yield lambda: list(
        {id(r): r.getMessage() for r in caplog.records if "lmcache" in r.name}.values()
    )
    logger.removeHandler(caplog.handler)
