"""Answers a long prompt twice with `vllm.LLM`. The second time, its KV is loaded.

python examples/repeated_prompt.py MODEL
lmcache-ascend simulate -- python examples/repeated_prompt.py MODEL    # with no NPU
"""

import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(
        sys.argv[1],
        kv_transfer_config={
            "kv_connector": "LMCacheAscendConnectorV1Dynamic",
            "kv_role": "kv_producer",
            "kv_connector_module_path": (
                "lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1"
            ),
        },
        enable_prefix_caching=False,  # so that any hit is the connector's
        enforce_eager=True,
        max_model_len=4096,
        kv_cache_memory_bytes=1 << 30,
    )
    prompt = "The tide came in, and the tide went out. " * 60 + "What did the tide do?"
    for attempt in "first", "second":
        (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=4))
        print(f"{attempt}: {result.num_cached_tokens} tokens loaded: {result.outputs[0].text!r}")
