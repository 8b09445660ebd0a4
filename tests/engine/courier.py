"""A transfer connector that needs no hardware: it hands a prompt's whole blocks over in a file."""

from dataclasses import dataclass, field

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base

BLOCK_TOKENS = 128


@dataclass
class Parcels(base.KVConnectorMetadata):
    outgoing: list = field(default_factory=list)  # each a file and its block ids
    incoming: list = field(default_factory=list)


def _asks(request, flag):
    return (request.kv_transfer_params or {}).get(flag)


def _num_blocks(request):
    return (request.num_prompt_tokens - 1) // BLOCK_TOKENS


class Courier(base.KVConnectorBase_V1, base.SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._parcels = Parcels()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_sent = _asks(request, "do_remote_prefill")
        return (_num_blocks(request) * BLOCK_TOKENS if is_sent else 0), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        block_ids = blocks.get_block_ids()[0][: _num_blocks(request)]
        if num_external_tokens:
            self._parcels.incoming.append((_asks(request, "file"), block_ids))
        elif _asks(request, "do_remote_decode"):
            self._parcels.outgoing.append((f"{request.request_id}.pt", block_ids))

    def build_connector_meta(self, scheduler_output):
        parcels, self._parcels = self._parcels, Parcels()
        return parcels

    def request_finished_all_groups(self, request, block_ids):
        params = {"do_remote_prefill": True, "file": f"{request.request_id}.pt"}
        return False, params if _asks(request, "do_remote_decode") else None

    def register_kv_caches(self, kv_caches):
        self._tensors = [tensor for layer in kv_caches.values() for tensor in layer]

    def start_load_kv(self, forward_context, **kwargs):
        for file, block_ids in self._get_connector_metadata().incoming:
            for tensor, blocks in zip(self._tensors, torch.load(file), strict=True):
                tensor[block_ids] = blocks.to(tensor.device)

    def wait_for_save(self):
        for file, block_ids in self._get_connector_metadata().outgoing:
            torch.save([tensor[block_ids].cpu() for tensor in self._tensors], file)

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, *args, **kwargs):
        pass
