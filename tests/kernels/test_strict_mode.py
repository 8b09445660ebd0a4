"""Each rule of the hardware has a kernel or call in wrong_kernels.cpp that the emulator catches."""

import subprocess
from pathlib import Path

import pytest

from lmcache_ascend.testing import emulator

pytestmark = pytest.mark.slow

FAULT, POISON = 507035, "165"
# Name: status, and part of the message or the value that was observed.
OUTCOMES = {
    # Ranges, units and alignment
    "too many rows": (FAULT, "blockCount"),
    "no rows": (FAULT, "blockCount"),
    "row too long": (FAULT, "blockLen must be 1 to"),
    "half an element": (FAULT, "whole elements"),
    "misaligned": (FAULT, "aligned to 32"),
    "padding overflows": (FAULT, "past the end of its local buffer"),
    "too much buffer": (FAULT, "184 KiB"),
    "too many buffers": (FAULT, "64 buffers"),
    "two pipes": (FAULT, "one TPipe"),
    "past the allocation": (FAULT, "outside every known allocation"),
    # Poison
    "copy": (0, ""),
    "copied byte": (0, "1"),
    "byte after the copy": (0, "0"),
    "unwritten buffer": (0, ""),
    "fresh byte": (0, POISON),
    "filler": (0, ""),
    "filler byte": (0, POISON),
    "byte after an odd copy": (0, "0"),
    # Buffer states
    "none free": (FAULT, "no free buffer"),
    "past the depth": (FAULT, "past the depth"),
    "empty queue": (FAULT, "empty queue"),
    "double free": (FAULT, "FreeTensor needs"),
    "use after free": (FAULT, "after FreeTensor"),
    "never freed": (FAULT, "ends without FreeTensor"),
    # The order of pipes
    "out before in": (FAULT, "not ordered after the copy into it"),
    "in after EnQue": (FAULT, "not ordered after the copy into it"),
    "scalar before in": (FAULT, "not ordered after the copy into it"),
    "refill before out": (FAULT, "not ordered after earlier reads"),
    "refill before scalar": (FAULT, "not ordered after earlier reads"),
    "refill after scalar": (0, ""),
    "refill after out": (0, ""),
    "flag never awaited": (FAULT, "has no WaitFlag"),
    "flag never set": (FAULT, "no SetFlag"),
    "stale scalar cache": (FAULT, "DataCacheCleanAndInvalid"),
    # Overlapping writes
    "overlap in": (FAULT, "into the Unified Buffer overlap"),
    "overlap out": (FAULT, "to global memory overlap"),
    "after a barrier": (0, ""),
    "overlap between cores": (FAULT, "two cores"),
    "adjacent cores": (0, ""),
    "cores in order": (0, "0"),
    # The host's side
    "byte before the drain": (0, "0"),
    "byte rewritten early": (0, "9"),
    "freed early": (FAULT, "outside every known allocation"),
    "mapped address": (0, ""),
    "host address": (FAULT, "only through its mapped address"),
    "DMA from a mapped address": (107000, "takes the host address"),
    "DMA across registrations": (107000, "past the end"),
    "registered twice": (507910, "already registered"),
    "no device": (107002, "has not set a device"),
    "unregistered early": (507013, "released under a queued DMA"),
    "silent launch": (0, ""),
    "byte after a silent launch": (0, "0"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, program = emulator.build(), tmp_path_factory.mktemp("wrong") / "wrong_kernels"
    source = Path(__file__).with_name("wrong_kernels.cpp")
    emulator.compile_against(folder, [source], program, ["-O0"])
    environ = {"LD_LIBRARY_PATH": str(folder)}
    output = subprocess.run([program], env=environ, stdout=subprocess.PIPE, text=True, check=True)
    lines = [line.split("|") for line in output.stdout.splitlines()]
    found = {name: (int(status), message) for name, status, message in lines}
    assert found.keys() == OUTCOMES.keys()
    return found


@pytest.mark.parametrize("name", OUTCOMES)
def test_outcome(outcomes, name):
    (status, message), (expected_status, expected) = outcomes[name], OUTCOMES[name]
    assert status == expected_status, message
    assert expected in message if status else expected == message
