"""`lmcache-ascend store --metrics-port`, as a real process that is scraped over loopback."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lmcache_ascend.cli.main import main
from lmcache_ascend.core.keys import owner_of
from lmcache_ascend.protocol.messages import Curve, CurvePoint, Pin, Report, Usage
from lmcache_ascend.store.process.metrics import PREFIX, families
from lmcache_ascend.testing.remotes import HOST, find_program, free_ports
from lmcache_ascend.testing.store import is_running, wait_until
from tests.store.peers import PAGE, dense, prompt
from tests.store.test_service import COMMAND, run, wait_for_line
from tests.store.test_service import spawn as spawn

pytestmark = pytest.mark.slow


@pytest.fixture
def port():
    return free_ports(1)[0]


@pytest.fixture
def start(spawn, port):
    def start(**env):
        store = spawn(*COMMAND, "store", "--metrics-port", str(port), **env)
        wait_for_line(store, "the store is ready")
        return store

    return start


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def by_series(metric_families):
    """Each value, by its name without the prefix and the values of its labels in their order."""
    return {
        (sample.name.removeprefix(PREFIX), *(v for _, v in sorted(sample.labels.items()))): (
            sample.value
        )
        for family in metric_families
        for sample in family.samples
    }


def scrape(port):
    return by_series(text_string_to_metric_families(get(port, "/metrics")[1]))


def listening(store):
    processes = [process := psutil.Process(store.pid), *process.children()]
    return [tuple(each.laddr) for process in processes for each in process.net_connections()]


def test_a_scrape_shows_the_stores_work_and_no_tenant(start, port, join, private_store, tmp_path):
    disk = str(tmp_path / "disk")
    store = start(LMCACHE_LOCAL_DISK=disk, LMCACHE_MAX_LOCAL_DISK_SIZE="1")
    assert listening(store) == [(HOST, port)]
    settings = private_store.settings(local_disk=disk, max_local_disk_size=1.0)
    model, keys = 'a "model"', prompt("a", 8)
    rank = join(settings, model=model).attach(dense())
    rank.owner = owner_of(b"model", "the-tenants-salt")
    rank.save(keys)
    rank.load(keys)
    rank.send(Pin(b"name", rank.owner, keys[:2], 600))
    rank.send(Report(100, {"disk": 60}, {"expired": 40}, device_tokens=7, resumed_tokens=5))
    rank.expect(Usage)
    private_store.wait_until_idle()

    expected = {
        ("healthy",): 1,
        ("engines", "on", model): 1,
        ("objects",): 8,
        ("model_bytes", model): 8 * PAGE,
        ("lookups_total",): 1,
        ("saved_objects_total",): 8,
        ("damaged_objects_total",): 0,
        ("tier_used_bytes", "memory"): 8 * PAGE,
        ("tier_limit_bytes", "disk"): 2**30,
        ("tier_healthy", "disk"): 1,
        ("pins",): 1,
        ("pinned_bytes",): 2 * PAGE,
        ("reported_device_tokens_total", model): 7,
        ("reported_asked_tokens_total", model): 100,
        ("reported_hit_tokens_total", model, "disk"): 60,
        ("reported_hit_tokens_total", model, "memory"): 0,
        ("reported_missed_tokens_total", model, "expired"): 40,
        ("reported_resumed_tokens_total", model): 5,
    }
    found = scrape(port)
    assert {series: found.get(series) for series in expected} == expected
    assert ("tier_eviction_age_seconds", "memory") not in found
    text = get(port, "/metrics")[1]
    assert not [word for word in ("salt", rank.owner.hex()[-8:], disk) if word in text]
    subprocess.run([find_program("promtool"), "check", "metrics"], input=text.encode(), check=True)
    assert get(port, "/health") == (200, "ok\n")
    assert get(port, "/other")[0] == 404


def test_each_point_of_a_curve_is_a_series(local):
    curve = Curve("disk", [CurvePoint(0.5, 1, 0.25), CurvePoint(2.0, 4, 0.75)])
    found = by_series(families(msgspec.structs.replace(local().store.status(), curves=[curve])))
    assert [found["estimated_hit_ratio", factor, "disk"] for factor in ("0.5", "2")] == [0.25, 0.75]


def test_health_fails_while_the_store_is_stuck_and_all_who_ask_wait_together(start, port):
    store = start()
    os.kill(store.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(32) as probes:  # in turn, they would take longer than `get` waits
        assert {code for code, _ in probes.map(lambda _: get(port, "/health"), range(32))} == {503}
    assert scrape(port) == {("healthy",): 0}
    os.kill(store.pid, signal.SIGCONT)
    wait_until(lambda: get(port, "/health")[0] == 200, "health")


def test_a_stuck_exporter_or_scraper_holds_nobody_up(start, port, join):
    store = start()
    with socket.create_connection((HOST, port)) as scraper:
        scraper.sendall(b"GET /met")
        assert get(port, "/health")[0] == 200
    (exporter,) = psutil.Process(store.pid).children()
    exporter.suspend()
    rank = join().attach(dense())
    rank.save(prompt("a", 2))
    assert rank.hit(prompt("a", 2))[0] == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_the_port_is_free_for_the_next_store(start, port, number):
    store = start()
    assert get(port, "/health")[0] == 200
    (exporter,) = psutil.Process(store.pid).children()
    os.kill(store.pid, number)
    wait_until(lambda: not is_running(exporter.pid), "the exporter to end")
    assert "Traceback" not in store.read_log()
    start()
    assert get(port, "/health")[0] == 200


def test_a_port_that_is_taken_is_named_and_costs_the_running_store_nothing(private_store, join):
    join()
    pid = private_store.status().pid
    with socket.create_server((HOST, 0)) as other:
        port = other.getsockname()[1]
        result = run("store", "--metrics-port", str(port))
    assert result.returncode == 1
    assert f"port {port} of {HOST}: Address already in use" in result.stderr
    assert private_store.status().pid == pid


def test_no_port_is_opened_unless_asked_for(spawn):
    store = spawn(*COMMAND, "store")
    wait_for_line(store, "the store is ready")
    assert listening(store) == []


@pytest.mark.parametrize(
    "flag", ["--metrics-port=0", "--metrics-port=65536", f"--metrics-host={HOST}"]
)
def test_flags_that_cannot_work_are_refused(private_store, flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["store", flag])
    assert f"error: {flag.partition('=')[0]}" in capsys.readouterr().err
