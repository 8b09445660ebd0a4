"""Another connector, for ours to share a MultiConnector with. It keeps whole prompts."""

from dataclasses import dataclass, field

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base

_BLOCK_TOKENS = 128


@dataclass
class Plan(base.KVConnectorMetadata):
    loads: list = field(default_factory=list)  # each a prompt and its block ids
    saves: list = field(default_factory=list)
    request_ids: set = field(default_factory=set)  # of the loads that must be reported


@dataclass
class Greeting(getattr(base, "KVConnectorHandshakeMetadata", object)):
    rank: int


class Neighbour(base.KVConnectorBase_V1, getattr(base, "SupportsHMA", object)):
    def __init__(self, vllm_config, role, kv_cache_config=None):
        super().__init__(vllm_config, role, *([kv_cache_config] if kv_cache_config else []))
        self.rank = vllm_config.parallel_config.rank
        self.offers_hits = True
        self.hits = 0
        self.greetings = None
        self._known, self._taken, self._blocks = set(), set(), {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        known = self.offers_hits and tuple(request.prompt_token_ids) in self._known
        tokens = (request.num_prompt_tokens - 1) // _BLOCK_TOKENS * _BLOCK_TOKENS
        return (tokens if known and not num_computed_tokens else 0), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._taken.add(request.request_id)
            self.hits += 1

    def build_connector_meta(self, scheduler_output):
        plan = Plan()
        for new in scheduler_output.scheduled_new_reqs:
            tokens = tuple(new.prompt_token_ids)
            block_ids = new.block_ids[0][: (len(tokens) - 1) // _BLOCK_TOKENS]
            (plan.loads if new.req_id in self._taken else plan.saves).append((tokens, block_ids))
            self._known.add(tokens)
        return plan

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def get_handshake_metadata(self):
        return Greeting(self.rank)

    def set_xfer_handshake_metadata(self, metadata):
        self.greetings = list(metadata.values())

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    def register_kv_caches(self, kv_caches):
        self._tensors = [tensor for layer in kv_caches.values() for tensor in layer]

    def start_load_kv(self, forward_context, **kwargs):
        for tokens, block_ids in self._get_connector_metadata().loads:
            for tensor, blocks in zip(self._tensors, self._blocks[tokens], strict=True):
                for block_id, block in zip(block_ids, blocks, strict=True):
                    tensor[block_id].copy_(block)

    def wait_for_save(self):
        for tokens, block_ids in self._get_connector_metadata().saves:
            self._blocks[tokens] = [[t[i].clone() for i in block_ids] for t in self._tensors]

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, *args, **kwargs):
        pass


class UnorderedNeighbour(Neighbour):
    """Loads inside the step too, but on a stream of its own, which no fence of ours holds back."""

    def start_load_kv(self, forward_context, **kwargs):
        if self._get_connector_metadata().loads:
            stream = torch.npu.Stream()
            with torch.npu.stream(stream):
                super().start_load_kv(forward_context, **kwargs)
            stream.synchronize()


class Transfer(Neighbour):
    """Loads as Mooncake's connector does: only when told to, once, and while the request waits."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._arriving, self._arrived = {}, set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return 0, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)[0], True

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            request.kv_transfer_params["do_remote_prefill"] = False
            block_ids = blocks.get_block_ids()[0][: num_external_tokens // _BLOCK_TOKENS]
            self._arriving[request.request_id] = tuple(request.prompt_token_ids), block_ids

    def build_connector_meta(self, scheduler_output):
        plan = super().build_connector_meta(scheduler_output)
        plan.loads, plan.request_ids = list(self._arriving.values()), set(self._arriving)
        self._arriving = {}
        return plan

    def start_load_kv(self, forward_context, **kwargs):
        super().start_load_kv(forward_context, **kwargs)
        self._arrived |= self._get_connector_metadata().request_ids

    def get_finished(self, finished_req_ids):
        arrived, self._arrived = self._arrived, set()
        return None, arrived
