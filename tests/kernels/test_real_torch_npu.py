"""Each torch_npu name and argument that the product uses exists in the real package.

The package cannot be imported without CANN, so its sources are read.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest

import lmcache_ascend

pytestmark = pytest.mark.slow

PRODUCT = Path(lmcache_ascend.__file__).parent
# What the product looks up by a string, and the real package defines in C++.
NATIVE = {"npu_stream", "vector_core_num", "get_npu_format"}
# The operators that the product calls. The real package adds them to itself as it is imported.
OPERATORS = {"_npu_flash_attention"}
# The product names its streams and events so, which is how their methods are found.
RECEIVERS = {
    "module": r"torch(_npu)?\.npu",
    "Stream": r".*torch_stream|.*stream\(.*\)",
    "Event": r"(.*\.)?event|.*events\[.*\]",
}


def signature(function, is_method):
    """Builds the signature of a parsed function, with None for every default."""
    arguments = ast.parse(f"lambda {ast.unparse(bare(function.args))}: None", mode="eval")
    found = inspect.signature(eval(compile(arguments, "<signature>", "eval")))
    return found.replace(parameters=list(found.parameters.values())[is_method:])


def bare(arguments):
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.defaults = [ast.Constant(None) for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(None) for default in arguments.kw_defaults]
    return arguments


def exported(folder, module):
    """The functions and classes of a module of torch_npu.npu, with those that it imports."""
    names = {}
    for node in ast.parse((folder / f"{module}.py").read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] = node
        elif module == "__init__" and isinstance(node, ast.ImportFrom):
            wanted = {alias.name for alias in node.names}
            if node.level == 1 and (folder / f"{node.module}.py").exists():
                theirs = exported(folder, node.module).items()
                names.update({name: it for name, it in theirs if wanted & {name, "*"}})
    return names


@pytest.fixture(scope="module")
def real(real_torch_npu):
    """The signatures in `torch.npu`, and those of the methods of its streams and events."""
    found = {"module": {}}
    for name, node in exported(real_torch_npu / "npu", "__init__").items():
        if isinstance(node, ast.FunctionDef):
            found["module"][name] = signature(node, False)
        else:
            methods = [method for method in node.body if isinstance(method, ast.FunctionDef)]
            found[name] = {method.name: signature(method, True) for method in methods}
            found["module"][name] = found[name].get("__new__") or found[name].get("__init__")
    return found


def check(real, source):
    """Returns the names that the source uses, and raises if the real package would."""
    used, tree = set(), ast.parse(source)
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute) or node.attr in NATIVE | OPERATORS:
            continue
        receiver = ast.unparse(node.value)
        assert receiver != "torch_npu" or node.attr in ("npu", "__version__", "__file__")
        for owner in (name for name, like in RECEIVERS.items() if re.fullmatch(like, receiver)):
            assert node.attr in real[owner], ast.unparse(node)
            if call := calls.get(node):
                real[owner][node.attr].bind(*call.args, **{k.arg: k for k in call.keywords})
            used.add(f"{owner}.{node.attr}")
    return used


def test_every_name_and_argument(real):
    used = set()
    for path in PRODUCT.rglob("*.py"):
        source = path.read_text()
        is_fake = "testing" in path.relative_to(PRODUCT).parts
        if not is_fake and (path.parent.name == "npu" or re.search(r"torch[._]npu", source)):
            used |= check(real, source)
    assert used >= {
        "module.Stream",
        "module.get_soc_version",
        "Stream.record_event",
        "Stream.wait_event",
        "Event.query",
    }


def test_native_names(real_torch_npu):
    library = (real_torch_npu / "lib/libtorch_npu.so").read_bytes()
    assert [name for name in NATIVE if name.encode() not in library] == []


def test_operators(real_torch_npu):
    tree = ast.parse((real_torch_npu / "op_plugin/atb/_atb_ops.py").read_text())
    (listed,) = (n.value for n in tree.body if ast.unparse(n).startswith("API_LIST ="))
    assert OPERATORS - set(ast.literal_eval(listed)) == set()


def test_the_chips_numbers(real_torch_npu):
    from lmcache_ascend.npu.routes import _SOC_VERSIONS

    header = (real_torch_npu / "include/torch_npu/csrc/core/npu/NpuVariables.h").read_text()
    numbers = {name: int(number) for name, number in re.findall(r"(Ascend\w+) = (\d+)", header)}
    found = {chip: [n for n in numbers if numbers[n] in its] for chip, its in _SOC_VERSIONS.items()}
    assert found == {"A2": ["Ascend910B1"], "A3": ["Ascend910_9391"], "A5": ["Ascend950"]}
    assert [numbers[name] for (name,) in found.values()] == [r[0] for r in _SOC_VERSIONS.values()]


@pytest.mark.parametrize(
    "mistake",
    [
        "torch.npu.no_such_thing()",
        "torch_npu._npu_no_such_operator()",
        "torch.npu.set_device(index=0)",
        "torch.npu.get_device_properties(device=0)",
        "self._torch_stream.drain()",
        "event.record(stream, True)",
    ],
)
def test_a_mistake_is_caught(real, mistake):
    with pytest.raises((AssertionError, TypeError)):
        check(real, mistake)
