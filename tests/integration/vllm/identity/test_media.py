"""Requests made by vLLM's own input processor, for a tiny Qwen3-VL."""

import numpy as np
import pytest

from lmcache_ascend.config import Settings
from lmcache_ascend.core.keys import KeyChain
from lmcache_ascend.integration.vllm.identity import RequestInputs, media, model_identity
from tests.integration.vllm.identity import checkpoints

pytestmark = pytest.mark.slow

CHUNK = 16
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
CACHES = {
    "both caches": {},
    "prefix cache": {"mm_processor_cache_gb": 0},
    "no cache": {"mm_processor_cache_gb": 0, "enable_prefix_caching": False},
}


def write_vision_model(folder):
    import tokenizers
    import transformers

    marks = ["vision_start", "vision_end", "image_pad", "video_pad"]
    special = [f"<|{mark}|>" for mark in [*marks, "im_end"]]
    alphabet = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    size = {"shortest_edge": 32 * 32, "longest_edge": 256 * 256}
    checkpoints.write(folder)
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(size=size, patch_size=16),
        video_processor=transformers.Qwen3VLVideoProcessor(size=size),
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[4]),
    ).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 8, 8]}
    text = {k: v for k, v in checkpoints.CONFIG.items() if isinstance(v, int)}
    transformers.Qwen3VLConfig(
        architectures=["Qwen3VLForConditionalGeneration"],
        text_config=text | {"head_dim": 64, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 128},
        vision_start_token_id=0,
        vision_end_token_id=1,
        image_token_id=2,
        video_token_id=3,
    ).save_pretrained(folder)
    return folder


def image(changed=False):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (128, 128, 3), dtype=np.uint8)
    pixels[77, 77, 1] ^= 128 * changed
    return Image.fromarray(pixels)


class Engine:
    """A request's way from the prompt to the scheduler."""

    def __init__(self, config):
        from vllm.multimodal.cache import engine_receiver_cache_from_config
        from vllm.v1.engine.input_processor import InputProcessor

        self.processor = InputProcessor(config)
        self.receiver = engine_receiver_cache_from_config(config)
        self.inputs = RequestInputs(config)

    def request(self, *images, text=None, video=None, **extras):
        from vllm import SamplingParams
        from vllm.v1.engine import EngineCoreRequest
        from vllm.v1.request import Request
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        prompt = {
            "prompt": text or "a" * 2 * CHUNK + (IMAGE + "b" * 2 * CHUNK) * len(images),
            "multi_modal_data": {"video": video} if video else {"image": list(images)},
        }
        (rendered,) = self.processor.renderer.render_cmpl([prompt | extras])
        sent = self.processor.process_inputs("r", rendered, SamplingParams(), ("generate",))
        sent.prompt_token_ids = np.array(sent.prompt_token_ids, np.int32)  # as they are sent
        got = MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(sent))
        if self.receiver is not None:
            got.mm_features = self.receiver.get_and_update_features(got.mm_features)
        return Request.from_engine_core_request(got, None)

    def keys(self, *images, **extras):
        request = self.request(*images, **extras)
        chain = KeyChain(b"root", self.inputs.of(request), CHUNK)
        return chain.keys(request.all_token_ids, 0, chain.num_chunks(request.num_tokens))


def shared(first, second):
    return len({*first} & {*second})


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def start(engine_config, vision_model):
    engines = []

    def start(model=vision_model, **options):
        engines.append(Engine(engine_config(model, skip_tokenizer_init=False, **options)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.processor.renderer.shutdown()


@pytest.mark.parametrize("caches", CACHES)
def test_images_count_by_content_from_their_position(start, caches):
    engine, one, other = start(**CACHES[caches]), image(), image(changed=True)
    assert [*engine.request(one).all_token_ids] == [*engine.request(other).all_token_ids]
    first = engine.keys(one, one)
    assert len(first) == 8
    assert engine.keys(image(), image()) == first
    assert shared(first, engine.keys(other, one)) == 2
    assert shared(first, engine.keys(one, other)) == 5
    resized = engine.keys(one, one, mm_processor_kwargs={"do_normalize": False, "max_pixels": 4096})
    assert shared(first, resized) == 2


def test_a_restart_another_path_and_other_caches_change_nothing(start, tmp_path):
    first = start().keys(image())
    assert start(write_vision_model(tmp_path), **CACHES["no cache"]).keys(image()) == first


def test_a_counter_that_restarts_is_not_taken_for_content(start):
    before, after = start(**CACHES["no cache"]), start(**CACHES["no cache"])
    requests = before.request(image()), after.request(image(changed=True))
    assert requests[0].mm_features[0].identifier == requests[1].mm_features[0].identifier
    assert before.inputs.of(requests[0]) != after.inputs.of(requests[1])


def test_a_clients_identifier_is_not_taken_for_content(start):
    named = {"multi_modal_uuids": {"image": ["photo"]}}
    engine = start(**CACHES["prefix cache"])
    first = engine.keys(image(), **named)
    assert first == engine.keys(image())
    assert shared(first, start().keys(image(changed=True), **named)) == 2
    # vLLM's encoder cache may now answer with either image, so neither is cached.
    assert engine.keys(image(changed=True), **named) == engine.keys(image(), **named) == first[:2]


def test_an_image_in_the_processor_cache_is_hashed_once(start, monkeypatch):
    engine, hashed, data_digest = start(), [], media._data_digest
    monkeypatch.setattr(media, "_data_digest", lambda d: hashed.append(d) or data_digest(d))
    named = {"multi_modal_uuids": {"image": ["photo"]}}
    assert engine.keys(image(), **named) == engine.keys(None, **named)
    assert len(hashed) == 1


def test_images_in_shared_memory_hit_within_one_engine(start):
    options = {"mm_processor_cache_type": "shm", "mm_processor_cache_gb": 0.2}
    engine = start(tensor_parallel_size=2, **options)
    request = engine.request(image())
    assert "address" in request.mm_features[0].data
    first = engine.keys(image())
    assert len(first) == 5
    assert engine.keys(image()) == first
    assert shared(first, engine.keys(image(changed=True))) == 2
    assert engine.keys(image(), multi_modal_uuids={"image": ["photo"]}) == first[:2]
    assert RequestInputs(engine.processor.vllm_config).of(request) != engine.inputs.of(request)


def test_videos_count_by_content(start):
    def keys(changed):
        frames = np.stack([np.asarray(image(changed and index == 3)) for index in range(4)])
        about = {"fps": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3], "duration": 2.0}
        video = (frames, about | {"do_sample_frames": False, "video_backend": "opencv"})
        return engine.keys(text="a" * 2 * CHUNK + VIDEO + "b" * CHUNK, video=video)

    engine = start()
    first = keys(changed=False)
    assert keys(changed=False) == first
    assert 2 <= shared(first, keys(changed=True)) < len(first) - 1


def test_processor_settings_are_part_of_the_model(engine_config, vision_model):
    launches = [{}, {"mm_processor_kwargs": {"max_pixels": 4096}}, {"video_pruning_rate": 0.5}]
    configs = [engine_config(vision_model, **launch) for launch in launches]
    assert len({model_identity(config, Settings()).result(120) for config in configs}) == 3
