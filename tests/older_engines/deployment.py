"""The launch lines of a DeepSeek deployment, as arguments for `start_engine`."""

import json
from typing import NamedTuple

from lmcache_ascend.integration.vllm.compat.ascend import platform_release
from lmcache_ascend.integration.vllm.compat.releases import SCHEDULER_0_9_2, WORKER_0_9_2

IS_0_9_2 = platform_release() == "0.9.2rc1"
_ENV = {
    # The scheduler is then within reach, and prompts that are sent together share a step.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "LMCACHE_ASCEND_STRICT": "1",
    # A busy machine must not turn hits into misses.
    "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "20",
    "LMCACHE_LOOKUP_TIMEOUT_MS": "30000",
}


class Deployment(NamedTuple):
    torchair: bool
    ascend_scheduler: bool
    quantization: str | None

    def __str__(self):
        mode = "torchair" if self.torchair else "eager"
        return f"{mode}-{self.scheduler}-{self.quantization or 'bfloat16'}"

    @property
    def scheduler(self):
        return "AscendScheduler" if self.ascend_scheduler else "Scheduler"

    def plain_line(self, model, connector=None):
        """What an operator writes who has read only upstream's manual."""
        # 0.9.2rc1's torchair mode slices by this factor, and transformers has made it a float.
        rope = json.loads((model / "config.json").read_text())["rope_scaling"]
        rope["factor"] = int(rope["factor"])
        return {
            "env": _ENV,
            "tensor_parallel_size": 2,
            "quantization": self.quantization and "ascend",
            "hf_overrides": {"rope_scaling": rope},
            "max_model_len": 640,
            "max_num_batched_tokens": 640,
            "enforce_eager": not self.torchair,
            "kv_transfer_config": connector,
            "additional_config": {
                "torchair_graph_config": {"enabled": self.torchair},
                "ascend_scheduler_config": {"enabled": self.ascend_scheduler},
            },
        }

    def line_for_hits(self, model, connector=None):
        """With what docs/releases.md adds. With no connector, only what a device hit needs."""
        line = self.plain_line(model, connector)
        line["enable_prefix_caching"] = self.torchair or not self.ascend_scheduler
        if IS_0_9_2 and (connector or self.torchair):
            line["worker_cls"] = WORKER_0_9_2
        if self.ascend_scheduler:
            line["additional_config"]["ascend_scheduler_config"] |= (
                {"scheduler_cls": SCHEDULER_0_9_2} if IS_0_9_2 else {"enable_chunked_prefill": True}
            )
        return line
