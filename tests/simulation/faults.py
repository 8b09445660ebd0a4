"""What goes wrong. Each fault is a method that says whether it struck, and ends by itself."""

import os
from functools import partial

from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.core.keys import tenant_digest
from lmcache_ascend.core.owners import Owners
from lmcache_ascend.protocol.messages import (
    Attach,
    Clear,
    GroupShape,
    Hello,
    NewObject,
    Purge,
    Purged,
    Reserve,
    Shard,
    Welcome,
)
from lmcache_ascend.testing import emulator
from lmcache_ascend.testing.fake import streams
from tests.simulation.hosts import LATENCY_SECONDS, Channel
from tests.simulation.scenario import LOOKUP_SECONDS

LONGEST_SECONDS = 4 * LOOKUP_SECONDS


class Faults:
    def __init__(self, simulation):
        self._simulation = simulation
        self._clock, self._random = simulation.clock, simulation.random
        self._npu = emulator.load()
        self._changed_tiers = set()

    def strike(self):
        if faults := self._simulation.scenario.faults:
            fault = self._random.choice(faults)
            self._simulation.seen[fault] += getattr(self, fault)()

    def slow_store(self):
        host = self._random.choice(self._simulation.hosts)
        host.latency = self._random.choice([0.003, 0.01, LOOKUP_SECONDS / 2])
        self._later(lambda: setattr(host, "latency", LATENCY_SECONDS))
        return True

    def stalled_store(self):
        host = self._random.choice(self._simulation.hosts)
        if not host.is_running:
            return False
        host.stall()
        self._later(host.resume)
        return True

    def killed_store(self):
        host = self._random.choice(self._simulation.hosts)
        if host.store is None or self._random.random() < 0.5:  # a restart is costly to simulate
            return False
        host.kill()
        self._later(host.start)
        return True

    def crashing_store(self):
        """It dies again as soon as it is back, while the engine takes no step."""
        host = self._random.choice(self._simulation.hosts)
        if not host.is_running or self._random.random() < 0.8:
            return False
        for _ in range(2):
            host.kill()
            host.start()
            self._clock.advance(0.02)
        return True

    def cleared_store(self):
        """As by `lmcache-ascend clear`."""
        return self._visit([Clear()])

    def purged_tenant(self):
        """As by `lmcache-ascend clear --salt`, on every host."""
        hosts, salt = self._simulation.hosts, self._random.choice(self._simulation.scenario.salts)
        if not all(host.is_running for host in hosts):
            return False
        request = Purge(owners=Owners(tenant=tenant_digest(salt)), is_remote=True)
        forgetting, asked_at, pending = self._simulation.forgetting, self._clock.now, set(hosts)

        def on_answer(host, answer):
            if isinstance(answer, Purged) and not any(tier.problem for tier in answer.tiers):
                pending.remove(host)
                if not pending:
                    forgetting.purged(salt, asked_at)

        return all(self._visit([request], None, h, partial(on_answer, h)) for h in hosts)

    def full_pool(self):
        """Another engine reserves all that it can, and dies before it has written anything."""
        shard = Shard(b"other", (GroupShape(0, ObjectExtent(1), 64),), "other")
        pages = self._simulation.scenario.pool_pages
        wanted = [NewObject(self._random.randbytes(32), 0, 0) for _ in range(pages)]
        return self._visit([Reserve(0, wanted)], shard)

    def lagging_rank(self):
        rank = self._random.choice(self._simulation.ranks)
        rank.patience = self._random.choice([8, 20, 60])
        rank.is_asleep = self._random.random() < 0.3

        def recover():
            rank.patience, rank.is_asleep = self._simulation.scenario.patience, False

        self._later(recover)
        return True

    def failed_copy(self):
        """Refusals in a row. A fault on the device is not simulated, since it ends the engine."""
        if self._simulation.scenario.copier != "kernel":
            return False
        return self._refuse_copies(self._random.choice([3, 12, 100]))

    def refused_copy(self):
        """One at a time: a second may hit torch's task queue, whose errors stop any engine."""
        return self._refuse_copies(1)

    def long_pause(self):
        """Such as a compilation: longer than every deadline of ours."""
        if self._random.random() < 0.7:  # it outlasts the other faults, and so hides them
            return False
        self._clock.advance(11)
        return True

    def reset_cache(self):
        return self._simulation.rig.scheduler.reset_connector_cache()

    def new_weights(self):
        """vLLM allows this only while no step is in flight and no request waits for a load."""
        rig = self._simulation.rig
        others = len(rig.scheduler.requests) - len(rig.scheduler.running)
        holds_blocks = others and any(
            request.status.name != "RUNNING" and request.num_computed_tokens
            for request in rig.scheduler.requests.values()
        )
        if rig.core.batch_queue or holds_blocks or self._simulation.checks.has_loads:
            return False
        assert rig.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        self._simulation.clients.change_weights()
        return True

    def slow_tier(self):
        rate = self._random.choice([1e4, 1e5, 1e6])
        latency = self._random.choice([0.001, 0.02])
        return self._change_a_tier(latency=latency, read_rate=rate, write_rate=rate)

    def full_tier(self):
        return self._change_a_tier(max_objects=self._random.choice([0, 10, 100]))

    def lossy_tier(self):
        """It loses some of its newest objects, and damages others."""
        tier = self._random.choice(self._simulation.tiers)
        for name in list(tier.objects)[-200:]:
            luck, stored = self._random.random(), bytearray(tier.objects[name])
            if luck < 0.05:
                del tier.objects[name]
            elif luck < 0.1:
                stored[int(luck * 1e6) % len(stored)] ^= 1
                tier.objects[name] = bytes(stored)
        return bool(tier.objects)

    def hung_tier(self):
        """Now and then for longer than the store's watchdog allows."""
        seconds = 12 if self._random.random() < 0.05 else None
        return self._change_a_tier(seconds, is_hung=True)

    def refusing_tier(self):
        if self._random.random() < 0.7:  # the store takes a while to come back to it
            return False
        return self._change_a_tier(**{self._random.choice(["refusal", "write_refusal"]): "no"})

    def _change_a_tier(self, seconds=None, **changes):
        tier = self._random.choice(self._simulation.tiers)
        if tier in self._changed_tiers:
            return False
        before = {name: getattr(tier, name) for name in changes}

        def recover():
            vars(tier).update(before)
            self._changed_tiers.remove(tier)

        vars(tier).update(changes)
        self._changed_tiers.add(tier)
        self._clock.after(seconds or self._random.uniform(0, LONGEST_SECONDS), recover)
        return True

    def _refuse_copies(self, count):
        streams.flush()
        self._npu.set(reject_copies=count, fail_after=self._random.randrange(4))
        self._later(lambda: self._npu.set(reject_copies=0))
        return True

    def _visit(self, messages, shard=None, host=None, on_answer=lambda answer: None):
        host = host or self._random.choice(self._simulation.hosts)
        if not host.is_running:
            return False
        channel = Channel(host, Hello(f"visitor {self._clock.now}", "other"))

        def on_news():
            for answer in channel.receive():
                on_answer(answer)
                if isinstance(answer, Welcome):
                    os.close(answer.pool_fd)
                    if shard:
                        channel.send(Attach(answer.generation, 0, shard))
                    for message in messages:
                        channel.send(message)

        channel.on_news = on_news
        self._later(channel.close)
        return True

    def _later(self, action):
        self._clock.after(self._random.uniform(0, LONGEST_SECONDS), action)
