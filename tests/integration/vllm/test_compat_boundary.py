"""Outside compat/, the integration neither probes vLLM's objects nor compares versions."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3] / "lmcache_ascend" / "integration" / "vllm"
# Hugging Face's configurations and the values in them differ by model, whatever the release.
MAY_BE_PROBED = re.compile(r"(.*\.)?hf_(text_)?config|value")
VERSION = re.compile(r"release|version")


def tells_releases_apart(node):
    match node:
        case ast.Call(ast.Name("hasattr"), [owner, _]) | ast.Call(
            ast.Name("getattr"), [owner, _, _]
        ):
            return not MAY_BE_PROBED.fullmatch(ast.unparse(owner))
        case ast.ExceptHandler(type=errors) if errors:
            return bool(re.search("ImportError|ModuleNotFoundError", ast.unparse(errors)))
        case ast.Compare(
            ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() | ast.Eq() | ast.NotEq()]
        ):
            return bool(VERSION.search(ast.unparse(node)))
    return False


def offences(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if tells_releases_apart(node)]


def test_only_compat_tells_releases_apart():
    files = [path for path in ROOT.rglob("*.py") if path.parent != ROOT / "compat"]
    found = {path.name: lines for path in files if (lines := offences(path.read_text()))}
    assert files and found == {}


@pytest.mark.parametrize(
    "source",
    [
        'getattr(request, "cache_salt", None)',
        'hasattr(spec, "tokens_per_state")',
        "launch.release >= 30",
        'vllm.__version__ == "0.35.0"',
        "try: import vllm.novel\nexcept ImportError: pass",
    ],
)
def test_each_way_of_telling_them_apart_is_found(source):
    assert offences(source)
