"""The courier for a C8 decode engine. Its peer's cache is float, so it quantises what arrives."""

import torch

from tests.engine.courier import Courier


def _to_int8_in_nz_order(blocks, scale):
    steps = (blocks * (1.0 / scale).view(blocks.shape[2:])).round().clamp(-128, 127)
    return steps.to(torch.int8).unflatten(-1, (-1, 32)).permute(0, 2, 3, 1, 4).reshape(blocks.shape)


class Int8Courier(Courier):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        layers = map(self._vllm_config.compilation_config.static_forward_context.get, kv_caches)
        self._scales = [s for layer in layers for s in (layer.k_cache_scale, layer.v_cache_scale)]

    def start_load_kv(self, forward_context, **kwargs):
        for file, block_ids in self._get_connector_metadata().incoming:
            arrivals = zip(self._tensors, torch.load(file), self._scales, strict=True)
            for tensor, blocks, scale in arrivals:
                tensor[block_ids] = _to_int8_in_nz_order(blocks, scale.cpu()).to(tensor.device)
