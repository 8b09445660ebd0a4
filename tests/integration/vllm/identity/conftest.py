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
def warnings(log):
    """Gives our warnings so far."""
    return lambda: [line.partition(" ")[2] for line in log if line.startswith("WARNING")]
