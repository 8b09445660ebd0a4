"""The rig: the installed vLLM's real engine loop and scheduler, real connectors, and no model.

Every rank runs in this process, on the fake NPU, which must be active before this is imported.
A stand-in model writes KV as a function of the token prefix, and raises `WrongKV` if it reads
anything else.

    with Rig(tensor_parallel_size=2, caches=Caches([FULL, WINDOW])) as rig:
        rig.generate(prompt(1000))
        rig.forget()
        request = rig.generate(prompt(1000), max_tokens=5)
        print(request.restored, request.computed, rig.hooks.seconds)
"""

# ruff: noqa: E402
from lmcache_ascend.testing.rig import platform

platform.load()

from lmcache_ascend.testing.rig.caches import FULL, STATE, WINDOW, Caches, RankCaches
from lmcache_ascend.testing.rig.config import DEEPSEEK, DENSE, OURS, multi
from lmcache_ascend.testing.rig.executor import WrongKV
from lmcache_ascend.testing.rig.requests import Image, Request, prompt
from lmcache_ascend.testing.rig.rig import Rig, ours_in

__all__ = [
    "DEEPSEEK",
    "DENSE",
    "FULL",
    "OURS",
    "STATE",
    "WINDOW",
    "Caches",
    "Image",
    "RankCaches",
    "Request",
    "Rig",
    "WrongKV",
    "multi",
    "ours_in",
    "prompt",
]
