"""DeepSeek-V3's caches at DP4 x TP4 on two hosts that share through Mooncake.

Each host's store runs in that host's network namespace. Its two engines are rigs in this process,
since an engine reaches its store through a file and uses no network.
"""

import contextlib
import itertools
import os
import sys

import pytest

from lmcache_ascend.testing.network import SWITCH_ADDRESS, Network
from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.remotes import Mooncake, find_program, passes_in_own_network
from lmcache_ascend.testing.store import PrivateStore, wait_until

pytestmark = [pytest.mark.engine, pytest.mark.fake_npu]

LAYERS, HIT, LENT = 61, 512, 1 << 30
CHUNK_BYTES = 256 * LAYERS * (512 + 64) * 2
COMMAND = "import sys; from lmcache_ascend.cli.main import main; sys.exit(main())"

_seeds = itertools.count()


class Server:
    """One host, with what runs on it between `boot` and `power_off`."""

    def __init__(self, host, master, folder):
        self.host, self._master, self._folder = host, master, folder
        self._running = contextlib.ExitStack()

    def boot(self):
        self.host.mend()
        self.store = self._running.enter_context(contextlib.closing(PrivateStore(0.5)))
        self._settings = settings = self.store.env | {
            "LMCACHE_REMOTE_URL": f"mooncakestore://{self._master.address}?global_segment_size=1GB",
            # With no model, computing is always faster than any tier.
            "LMCACHE_ASCEND_TIER_TIMEOUT": "4",
            "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "30",
            "LMCACHE_ASCEND_STRICT": "true",
        }
        command = [*self.host.enter, sys.executable, "-c", COMMAND, "store"]
        log = self._folder / f"{self.host.address}.log"
        self.process = LoggedProcess(command, log, os.environ | self._master.env | settings)
        self._running.callback(self.process.end, 0)

    def start_engines(self):
        from lmcache_ascend.testing.rig import DEEPSEEK, Caches, Rig

        self.store.status()  # or an engine would start one here, outside the host
        launch = {"tensor_parallel_size": 4, "data_parallel_size": 4, "data_parallel_size_local": 2}
        launch |= {"model": DEEPSEEK | {"num_hidden_layers": LAYERS}, "max_model_len": 640}
        launch |= {"caches": Caches(num_blocks=7, layers=LAYERS), "store_seconds": 30}
        self.engines = [
            self._running.enter_context(Rig(environ=self._settings, **launch)) for _ in range(2)
        ]

    def power_off(self):
        self.host.cut()
        self._running.close()

    def serve(self, tokens, engine=0):
        """Returns the tokens restored. The rig checks the answer, and every byte on every rank."""
        restored = self.engines[engine].generate(tokens).restored
        self.engines[engine].forget()
        return restored

    def compute(self, engine=0):
        """Returns a new prompt, once this host has saved it."""
        from lmcache_ascend.testing.rig import prompt

        tokens = prompt(HIT + 1, next(_seeds))
        assert self.serve(tokens, engine) == 0
        self.store.wait_until_idle()
        return tokens

    def problem(self):
        return self.store.status().tiers[1].problem


def test_hosts_share_prompts_and_outlive_the_link_the_master_and_each_other(request, tmp_path):
    find_program("ip")
    if passes_in_own_network(request):
        return
    request.getfixturevalue("npu").set(devices=4)
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))
        master = stack.enter_context(contextlib.closing(Mooncake(tmp_path, SWITCH_ADDRESS)))
        first, second = servers = [Server(network.add_host(), master, tmp_path) for _ in range(2)]
        for server in servers:
            stack.callback(server.power_off)
            server.boot()

        def wait_for_lenders(count):
            wait_until(lambda: master.view.lent_bytes() == count * LENT, f"{count} hosts to lend")

        def check_sharing():
            wait_for_lenders(2)
            wait_until(lambda: not (first.problem() or second.problem()), "the tiers to work")
            for saver, loader in itertools.permutations(servers):
                assert loader.serve(saver.compute(), engine=1) == HIT

        assert "master cannot be reached" in wait_until(first.problem, "the missing master")
        master.start()
        for server in servers:
            server.start_engines()
        check_sharing()
        # Sixteen ranks have held two prompts. Mooncake has each chunk once, as does each host.
        assert master.view.metric("allocated_bytes") // CHUNK_BYTES == 4
        tokens = first.compute(engine=1)
        assert [second.serve(tokens, engine) for engine in (0, 1)] == [HIT, HIT]
        assert second.store.status().counts["fetched_objects"] == 4

        on_first, on_second = first.compute(), second.compute()
        second.host.cut()
        assert (first.serve(on_second), second.serve(on_first)) == (0, 0)
        assert second.serve(on_second, engine=1) == HIT
        wait_for_lenders(1)
        second.host.mend()
        check_sharing()

        on_first = first.compute()
        master.kill()
        assert (second.serve(on_first), first.serve(on_first, engine=1)) == (0, HIT)
        assert "master does not answer" in second.problem()
        master.start()
        check_sharing()

        on_first, on_second = first.compute(), second.compute()
        second.power_off()
        assert first.serve(on_second) == 0
        second.boot()
        second.start_engines()
        check_sharing()
        assert second.serve(on_first) == HIT

        for server in servers:
            assert server.process.is_running()
            assert "damaged_objects" not in server.store.wait_until_idle().counts
