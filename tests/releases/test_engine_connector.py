"""LMCacheAscendEngineConnector, with LMCache's real engine. The rig checks every byte it reads."""

import os
import threading
from pathlib import Path

import pytest
import torch
import zmq

from lmcache_ascend.config import SettingsError
from lmcache_ascend.integration.lmcache.leases import DISK, MEMORY
from lmcache_ascend.integration.vllm import plugin
from lmcache_ascend.integration.vllm.worker import LoadFailed
from lmcache_ascend.testing.connector import ENGINE_CONNECTOR
from lmcache_ascend.testing.rig import DEEPSEEK, FULL, WINDOW, Caches, Image, Rig, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import HIT, LONG, each, eventually, needs, next_turn, offers, warm
from tests.releases.schedulers import ALL, DEFAULT, DRAFTING, named
from tests.releases.test_operator import deepseek
from tests.releases.test_schedulers import PIPELINED, STAGES, check_crowd

pytestmark = pytest.mark.slow

SETTINGS = {
    "LMCACHE_MAX_LOCAL_CPU_SIZE": "0.03",
    "LMCACHE_LOOKUP_TIMEOUT_MS": "30000",  # a busy machine must not turn hits into misses
    "LMCACHE_ASCEND_STRICT": "1",
    "LMCACHE_ASCEND_CONSUMER_SAVES": "1",
    "LMCACHE_TRACK_USAGE": "false",
}
CHUNK_GIB = 256 * 2 * 2 * 2 * 8 * 2 / 2**30  # of the rig's dense model


@pytest.fixture
def start(npu, monkeypatch):
    """`start(scheduler, extra_config, **options)` closes the last rig, which must hold nothing."""
    from lmcache.inprocess.v1.lookup_client.factory import ZmqRouterServerTransport

    # Each rank's shutdown waits for this timeout, in milliseconds, and the rig's ranks end in turn.
    monkeypatch.setattr(ZmqRouterServerTransport.__init__, "__defaults__", (50,))
    rigs = []

    def close():
        while rigs:
            with rigs.pop() as rig:
                if rig._is_dead:
                    continue
                rig.forget()
                assert not len(rig.connector.scheduler.tracker)
                assert not any(len(side.leases) for side in sides(rig))
                for side in sides(rig):
                    memory = side.engine.storage_manager.local_cpu_backend.hot_cache
                    eventually(lambda cache=memory: all(o.can_evict for o in cache.values()))

    def start(scheduler=DEFAULT, extra_config=None, **options):
        close()
        extra = {"kv_role": scheduler.role, "kv_connector_extra_config": extra_config or {}}
        options = scheduler.options(monkeypatch, {"connector": ENGINE_CONNECTOR | extra, **options})
        options["environ"] = SETTINGS | options.get("environ", {})
        rigs.append(Rig(**options))
        return rigs[-1]

    yield start
    close()


def sides(rig):
    return [worker.connector.worker for worker in rig.workers]


def restored(rig, tokens=LONG, **options):
    rig.forget()
    return rig.generate(tokens, 2, **options).restored


@each(ALL)
def test_hits_cancels_and_preemption(start, scheduler):
    rig = start(scheduler, caches=Caches(num_blocks=16, layers=1), tensor_parallel_size=2)
    assert rig.generate(prompt(6), 4).restored == rig.generate(LONG, 4).restored == 0
    assert restored(rig) == HIT
    rig.forget()
    rig.generate(LONG[:200])
    assert rig.generate(LONG, 4).restored == HIT - 128  # the device has half of the first chunk

    # With no connector too, this scheduler dies on a cancelled request that waited for blocks.
    all_must_fit = str(scheduler).startswith("BatchJobAware") and not since("0.35")
    for steps in range(4):
        rig.forget()
        prompts = [prompt(300 if all_must_fit else 900, seed=steps + 1), LONG, LONG]
        requests = [rig.add(tokens, 50) for tokens in prompts[: 2 if all_must_fit else 3]]
        for _ in range(steps):
            rig.step()
        for request in requests:
            rig.abort(request)
    check_crowd(rig, scheduler)


@each(named("Scheduler", "AsyncScheduler", "AscendScheduler"))
def test_a_preempted_request_resumes_from_the_cache(start, scheduler):
    rig = start(scheduler, caches=Caches(num_blocks=18, layers=1), enable_prefix_caching=False)
    requests = [rig.add(prompt(1000, seed), 60) for seed in (1, 2)]
    rig.run()
    assert all(request.answered for request in requests)
    assert sorted(request.restored for request in requests) == [0, HIT]


@each(named("Scheduler", "AscendScheduler"))
@pytest.mark.parametrize("torchair", [False] if since("0.18") else [False, True])
def test_deepseek_at_tp_4_with_six_tokens_and_then_a_long_prompt_twice(start, scheduler, torchair):
    rig = start(scheduler, **deepseek(scheduler, torchair))
    assert rig.generate(prompt(6), 8).restored == rig.generate(LONG, 4).restored == 0
    assert restored(rig) == HIT
    for side in sides(rig):
        assert side.npu.copier == "kernel" and side.npu.use_mla


@each(DRAFTING[:1])
def test_draft_layers_and_answers_are_restored(start, scheduler):
    rig = start(scheduler, {"lmcache.save_decode_cache": True}, drafts=2)
    first = rig.generate(LONG, 60)
    assert restored(rig) == HIT
    assert restored(rig, next_turn(first)) == 1024
    assert restored(rig, LONG[:512] + prompt(300, seed=4)) == 256  # drafts saw the next token


@each(PIPELINED[-1:])
def test_pipeline_stages_and_prefill_in_pieces(start, scheduler):
    rig = warm(start(scheduler, model=DEEPSEEK, max_num_batched_tokens=200, **STAGES))
    assert restored(rig) == HIT


def test_salts_adapters_images_and_resets_are_keyed(start, tiny_lora):
    from vllm.lora.request import LoRARequest

    rig = warm(start(enable_lora=True))
    one, other = (LoRARequest(f"a{n}", n, str(tiny_lora(n))) for n in (1, 2))
    for options in {"cache_salt": "a"}, {"cache_salt": "b"}, {"lora": one}, {"lora": other}:
        assert (restored(rig, **options), restored(rig, **options)) == (0, HIT), options
    for name in "cat", "dog":
        images = [Image(name, 511, 200)]  # one position of it is in the second chunk
        assert (restored(rig, images=images), restored(rig, images=images)) == (256, HIT)
    assert restored(rig) == HIT
    rig.connector.reset_cache()
    assert (restored(rig), restored(rig)) == (0, HIT)


def test_other_weights_miss_what_a_restart_finds(start, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    remote = {"lmcache.remote_url": f"fs://host:0{tmp_path}"}
    warm(start(extra_config=remote))
    eventually(lambda: len(list(tmp_path.glob("*.data"))) == 3)
    assert restored(start(extra_config=remote, weights=1)) == 0
    assert restored(start(extra_config=remote)) == HIT


def on_disk_only(folder):
    return {
        "lmcache.local_cpu": False,
        "lmcache.local_disk": str(folder),
        "lmcache.max_local_disk_size": 1,
    }


def written(rig, count):
    """The files of the last rank, in the order of the prompt's chunks."""
    for side in sides(rig):
        entries = side.engine.storage_manager.storage_backends[DISK].dict
        eventually(lambda entries=entries: len(entries) == count)
    chunks = side.engine.token_database.process_tokens(LONG)
    return [entries[key].path for _, _, key in chunks if key in entries]


@pytest.mark.parametrize("in_background", [False, True], ids=["blocking", "async_loading"])
@each(named("Scheduler", "AscendScheduler"))
def test_a_lost_or_short_file_shortens_the_hit(start, tmp_path, scheduler, in_background):
    config = on_disk_only(tmp_path) | {"lmcache.enable_async_loading": in_background}
    rig = warm(start(scheduler, config, tensor_parallel_size=2))
    for chunk, damage in (2, os.remove), (1, lambda path: os.truncate(path, 100)), (0, os.remove):
        paths = written(rig, 3)
        assert restored(rig) == HIT
        damage(paths[chunk])
        assert restored(rig) == chunk * 256
    written(rig, 3)
    assert restored(rig) == HIT


def test_a_hit_outlasts_a_clear_between_its_lookup_and_its_load(start):
    rig = warm(start())

    def clear(call):
        if call.hook == "get_num_new_matched_tokens":
            engine = sides(rig)[0].engine
            assert engine.clear(LONG) == 3 and engine.lookup(LONG) == 0

    rig.hooks.listeners.append(clear)
    assert rig.generate(LONG, 2).restored == HIT


def test_a_prefix_longer_than_host_memory_is_restored_as_far_as_it_fits(start, tmp_path):
    config = on_disk_only(tmp_path) | {"lmcache.max_local_cpu_size": 2.5 * CHUNK_GIB}
    rig = start(extra_config=config)
    fill_disk(rig)
    assert restored(rig) == 512


def fill_disk(rig):
    """A chunk at a time, since a save that finds host memory full is dropped."""
    for count in 1, 2, 3:
        warm(rig, LONG[: 256 * count + 1])
        written(rig, count)
        eventually(lambda: sides(rig)[0].leases._room(2) == 2)


def test_pinned_chunks_shorten_a_hit_that_needs_their_room(start, tmp_path):
    config = {"lmcache.local_cpu": True, "lmcache.max_local_cpu_size": 3.5 * CHUNK_GIB}
    rig = start(extra_config=on_disk_only(tmp_path) | config)
    fill_disk(rig)
    engine, pinned = sides(rig)[0].engine, prompt(300, seed=7)
    warm(rig, pinned)
    assert engine.lookup(pinned, search_range=[MEMORY], lookup_id="controller", pin=True) == 256
    assert restored(rig) == 512
    engine.lookup_unpin("controller")
    eventually(lambda: sides(rig)[0].leases._room(3) == 3)
    assert restored(rig) == HIT


def test_a_lost_file_costs_no_host_memory(start, tmp_path):
    config = on_disk_only(tmp_path) | {"lmcache.max_local_cpu_size": 3.5 * CHUNK_GIB}
    rig = start(extra_config=config)
    fill_disk(rig)
    os.remove(written(rig, 3)[0])
    assert restored(rig, LONG[:300]) == 0
    written(rig, 3)
    eventually(lambda: sides(rig)[0].leases._room(3) == 3)
    assert restored(rig) == HIT


def test_a_file_that_another_engine_rewrites_during_its_read_is_a_miss(start, tmp_path):
    rig = warm(start(extra_config=on_disk_only(tmp_path)))
    second = written(rig, 3)[1]
    os.utime(second, (1, 1))
    disk = sides(rig)[0].engine.storage_manager.storage_backends[DISK]
    read_file = disk.read_file

    def read_while_rewritten(key, buffer, path):
        if path != second:
            return read_file(key, buffer, path)
        whole = Path(path).read_bytes()
        with open(path, "wb") as file:
            read_file(key, buffer, path)
            return file.write(whole)

    disk.read_file = read_while_rewritten
    assert restored(rig) == 256


def test_a_save_does_not_wait_for_room_that_a_waiting_request_holds(start, log):
    config = {"lmcache.max_local_cpu_size": 3.5 * CHUNK_GIB}
    config["lmcache.extra_config"] = {"force_store_wait": True}
    rig = warm(start(extra_config=config, caches=Caches(num_blocks=12)))
    requests = [rig.add(prompt(700, seed=3), 5), rig.add(LONG, 2)]
    rig.run()
    assert [request.restored for request in requests] == [0, HIT]
    assert any("Ignoring force_store_wait" in line for line in log)


def test_a_device_hit_does_not_save_again_what_only_a_remote_has(start, tmp_path):
    remote = {"lmcache.local_cpu": False, "lmcache.remote_url": f"fs://host:0{tmp_path}"}
    rig = start(extra_config=remote)
    rig.generate(LONG)
    eventually(lambda: sides(rig)[0].engine.lookup(LONG) == HIT)
    stats = sides(rig)[0].engine.stats_monitor
    saves = stats.store_request_id
    assert rig.generate(LONG).restored == 0 and stats.store_request_id == saves
    assert restored(rig) == HIT


@needs("0.11", "lookups that may be deferred")
def test_a_lookup_is_cancelled_through_lmcaches_wrappers(start):
    wrapped = {"lmcache.enable_async_loading": True, "lmcache.enable_chunk_statistics": True}
    rig = warm(start(extra_config=wrapped))
    with sides(rig)[0].leases._lock:  # holds the worker's answer back
        request = rig.add(LONG, 2)
        waiting = rig.scheduler.requests[request.id]
        assert rig.connector.get_num_new_matched_tokens(waiting, 0) == (None, False)
        rig.connector.request_finished(waiting, [])
    rig.abort(request)
    assert restored(rig) == HIT


@needs("0.11", "lookups that may be deferred")
def test_lookups_in_the_background_pass_a_request_over(start):
    config = {"lmcache.enable_async_loading": True}
    rig = warm(start(extra_config=config, caches=Caches(num_blocks=16, layers=1)))
    calls = rig.hooks.record()
    leases = sides(rig)[0].leases
    with leases._lock:  # holds the worker's answer back
        request = rig.add(LONG, 2)
        rig.scheduler.connector.get_num_new_matched_tokens(rig.scheduler.requests[request.id], 0)
    rig.run()
    assert offers(calls)[0] == (None, False) and request.restored == HIT
    check_crowd(rig, DEFAULT)


def test_lookup_threads_end_before_their_sockets_close(start, monkeypatch):
    """Closing a socket on which a thread waits can abort the process."""
    rig = start(extra_config={"lmcache.enable_async_loading": True}, tensor_parallel_size=2)
    owners = [side._manager.lookup_server for side in sides(rig)]
    owners.append(rig.connector.scheduler._manager.lookup_client)
    threads, close, waiting = (
        {each.pull_socket: each.thread for each in owners},
        zmq.Socket.close,
        [],
    )

    def watched(socket, linger=None):
        if socket in threads:
            waiting.append(threads.pop(socket).is_alive())
        close(socket, linger)

    monkeypatch.setattr(zmq.Socket, "close", watched)
    start()
    assert waiting == [False] * 3


def test_a_rank_that_does_not_answer_costs_one_timeout(start, log):
    config = {"lmcache.lookup_timeout_ms": 1000, "lmcache.blocking_timeout_secs": 1}
    rig = warm(start(extra_config=config))
    sides(rig)[0]._manager.close_lookup_server()
    assert [restored(rig) for _ in range(3)] == [0, 0, 0]
    assert sum("LMCache does not answer" in line for line in log) == 1


@pytest.fixture
def lose_device(monkeypatch):
    """Makes the next wait for a stream fail."""

    def lose_device():
        stream = type(torch.npu.current_stream())
        synchronize = stream.synchronize

        def fail(self):
            monkeypatch.setattr(stream, "synchronize", synchronize)
            synchronize(self)
            raise RuntimeError("the device is lost")

        monkeypatch.setattr(stream, "synchronize", fail)

    return lose_device


def test_a_failed_save_is_a_later_miss(start, lose_device, log):
    rig = start()
    side = sides(rig)[0]
    lose_device()
    assert rig.generate(LONG).answered
    assert any("A save failed" in line for line in log)
    assert side.engine.lookup(LONG) == 0
    assert (restored(rig), restored(rig)) == (0, HIT)


def test_the_model_never_reads_a_load_that_the_device_failed(start, lose_device):
    rig = warm(start())
    lose_device()
    request = rig.add(LONG, 2)
    with pytest.raises(LoadFailed, match="the device is lost"):
        rig.run()
    assert request.restored == HIT and not request.output


def test_lmcaches_file_variables_and_launch_line_apply(start, tmp_path, log):
    file = tmp_path / "lmcache.yaml"
    file.write_text("chunk_size: 128\nuse_layerwise: true\npriority_limit: 0\ncache_policy: FIFO\n")
    environ = {"LMCACHE_CONFIG_FILE": str(file), "LMCACHE_MIN_RETRIEVE_TOKENS": "300"}
    environ["LMCACHE_ASCEND_MAX_AGE"] = "12h"
    line = {"lmcache.cache_policy": "LFU", "skip_last_n_tokens": 200, "tenant_quota": "50%"}
    line["lmcache"] = {"max_tokens_per_load": 700}  # as vLLM's dotted options give it
    rig = warm(start(extra_config=line, environ=environ))
    assert sides(rig)[0].engine.config.cache_policy == "LFU"
    assert [restored(rig, LONG[:end]) for end in (1000, 800, 500)] == [640, 512, 0]
    for name in "use_layerwise", "max_age", "tenant_quota":
        assert sum(f"Ignoring {name}" in line for line in log) == 1


@needs("0.11", "events with a medium")
def test_kv_events_name_vllms_hashes(start, tiny_lora):
    from vllm.lora.request import LoRARequest

    rig = start(extra_config={"lmcache.enable_kv_events": True})
    calls = rig.hooks.record()
    rig.generate(LONG, cache_salt="a", lora=LoRARequest("sql", 7, str(tiny_lora(1))))
    events = [event for call in calls if call.hook == "take_events" for event in call.result]
    assert [token for event in events for token in event.token_ids] == LONG[:HIT]
    assert {(event.medium, event.lora_id) for event in events} == {("CPU", 7)}
    assert not since("0.18") or events[0].extra_keys == [("sql", "a"), ("sql",)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lmcache.enable_blending": True}, "Remove enable_blending"),
        ({"lmcache.enable_controller": True}, "controller_pull_url is required"),
        ({"lmcache.cache_policy": "best"}, "does not start.*BEST"),
        ({"lmcache.remote_serde": "cachegen"}, "Remove remote_serde"),
        ({"lmcache.remote_url": "lm://127.0.0.1:1"}, "no backend for .*'lm://'"),
        ({"lmcache.max_local_cpu_size": "20GB"}, "max_local_cpu_size must be a number of GiB"),
        ({"lmcache.max_local_cpu_size": 0}, "max_local_cpu_size must be a number of GiB"),
        ({"lmcache.chunk_size": 0}, "chunk_size must be a number of tokens"),
        ({"skip_last_n_tokens": "-3"}, "must be a number of tokens"),
    ],
)
def test_a_wrong_configuration_stops_start_up(start, config, message):
    with pytest.raises(SettingsError, match=message):
        start(extra_config=config)
    storage_threads = [thread for thread in threading.enumerate() if "storage" in thread.name]
    assert all(thread.daemon for thread in storage_threads)  # any other would hang the exit


@needs("0.18", "a connector for several groups")
def test_a_model_that_it_cannot_serve_is_sent_to_the_default_connector(start):
    with pytest.raises(SettingsError, match=f"sliding windows.*{plugin.NAME}"):
        start(caches=Caches([FULL, WINDOW]), disable_hybrid_kv_cache_manager=False)
