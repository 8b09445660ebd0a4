import json

import pytest

from lmcache_ascend.bench.traces.sizes import Size, Sizes, sizes_for
from lmcache_ascend.bench.traces.trace import TraceError, TraceRequest, read_trace
from lmcache_ascend.bench.traces.workload import make_trace
from tests.bench.traces.helpers import BLOCK, trace_of

LINES = [
    '{"timestamp": 0, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 2]}',
    '{"timestamp": 0.5, "input_length": 1024, "hash_ids": [0, "x"], "user": "é"}',
    '{"input_length": 1030.0, "output_length": 0, "hash_ids": [9, 1]}',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_a_file_gives_the_whole_blocks_of_each_prefix(tmp_path, encoding, newline):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(newline.join(LINES).encode(encoding))
    trace = read_trace(path)
    assert trace.requests == (
        TraceRequest((1, 2), 1100, 7),
        TraceRequest((1, 3), 1024, 1),
        TraceRequest((4, 5), 1030, 0),  # its hash id 1 follows another block
    )
    assert (trace.prompt_tokens, trace.unique_blocks, trace.repeated_tokens) == (3154, 5, BLOCK)


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"input_length": 5}', "missing required field `hash_ids`"),
        ('{"input_length": 0, "hash_ids": []}', "input_length"),
        ('{"input_length": 5.5, "hash_ids": [1]}', "input_length"),
        ('{"input_length": 5, "hash_ids": [null]}', "hash_ids[0]"),
        ('{"input_length": 5, "hash_ids": [1], "output_length": -1}', "output_length"),
        (json.dumps({"input_length": 600, "hash_ids": [*range(38)]}), "needs 2 hash_ids"),
        ('{"input_length": 5, "hash_ids": [1', "truncated"),
        ("timestamp,input_length", "one JSON object"),
        ("[1, 2]", "Expected `object`"),
    ],
)
def test_a_bad_line_gives_its_number_and_the_cause(tmp_path, line, cause):
    path = tmp_path / "trace.jsonl"
    path.write_text(f"{LINES[0]}\n\n{line}\n")
    with pytest.raises(TraceError, match=r"trace\.jsonl, line 3: ") as raised:
        read_trace(path)
    assert cause in str(raised.value)


def test_a_file_that_is_missing_or_empty(tmp_path):
    with pytest.raises(TraceError, match="No such file"):
        read_trace(tmp_path / "trace")
    (tmp_path / "trace").write_text("\n")
    with pytest.raises(TraceError, match="no request"):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    "pool, device, expected",
    [
        ("50%", "pool/3", (13, 4)),
        ("5120", "pool", (10, 10)),
        ("1.024M", "25.6k", (2000, 50)),
        ("0.1%", "100%", (2, 26)),
    ],
)
def test_sizes(pool, device, expected):
    trace = trace_of("abcdefghijklmnopqrstuvwxyz", "abc")
    assert sizes_for(trace, Size.parse(pool), Size.parse(device)) == Sizes(*expected)


def test_the_made_up_trace_depends_only_on_its_seed_and_repeats_some_of_itself():
    trace = make_trace(500, seed=1)
    assert make_trace(600, seed=1).first(500) == trace != make_trace(500, seed=2)
    assert 0.3 < trace.repeated_tokens / trace.prompt_tokens < 0.8
