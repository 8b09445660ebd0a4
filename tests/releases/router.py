"""A router's index in the test's process, fed with all that a rig's engine publishes."""

import itertools
from collections import defaultdict

import msgspec

from lmcache_ascend.testing.rig import prompt

PER_BLOCK = "extra_keys", "lookahead_token_ids"
_endpoints = (f"inproc://events-{number}" for number in itertools.count())


def publishing(endpoint=None):
    """The launch option that switches vLLM's events on."""
    from vllm.config import KVEventsConfig

    config = KVEventsConfig(True, publisher="zmq", endpoint=endpoint or next(_endpoints))
    return {"kv_events_config": config}


class Router:
    def __init__(self, rig, store):
        self.rig, self.store, self.batches = rig, store, []
        self.blocks = defaultdict(dict)  # by medium, then by group and hash: its description
        publisher = rig.scheduler.kv_event_publisher
        publish = publisher.publish
        publisher.publish = lambda batch: (self._apply(batch.events), publish(batch))

    def catch_up(self):
        """Lets the store end its work, and gives the engine steps in which to publish."""
        for _ in range(2):
            self.rig.settle()
            self.store.wait_for(lambda now: not (now.leases or now.reservations or now.tier_jobs))
            self.rig.generate(prompt(6))
        return self

    def tokens(self, medium, tokens, salt=None, start=0):
        """How far a prompt's blocks of group 0 reach in this medium, from those before `start`."""
        children = {}
        for source, blocks in self.blocks.items():
            for (group, name), block in blocks.items():
                is_salted = salt in (block.get("extra_keys") or (None,))
                if not group and (block["parent_block_hash"] is not None or is_salted):
                    edge = block["parent_block_hash"], tuple(block["token_ids"])
                    children.setdefault(edge, (name, set()))[1].add(source)
        end, parent, size = 0, None, self.rig.vllm_config.cache_config.block_size
        while found := children.get((parent, tuple(tokens[end : end + size]))):
            parent, media = found
            if end >= start and medium not in media:
                break
            end += size
        return end

    def held(self, tokens, salt=None):
        """The prompt's tokens in host memory, and in storage."""
        self.catch_up()
        return self.tokens("CPU", tokens, salt), self.tokens("STORAGE", tokens, salt)

    def _apply(self, events):
        self.batches.append(list(events))
        for event in events:
            fields = msgspec.structs.asdict(event)
            if not fields:  # AllBlocksCleared
                self.blocks.clear()
                continue
            blocks, group = self.blocks[fields.pop("medium")], fields.get("group_idx")
            for index, name in enumerate(hashes := fields.pop("block_hashes")):
                if "token_ids" not in fields:
                    blocks.pop((group, name), None)
                    continue
                size = event.block_size
                lists = {key: fields[key][index] for key in PER_BLOCK if fields.get(key)}
                blocks[group, name] = fields | {
                    "parent_block_hash": hashes[index - 1] if index else event.parent_block_hash,
                    "token_ids": event.token_ids[index * size : (index + 1) * size],
                    **lists,
                }
