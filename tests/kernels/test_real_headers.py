"""The launcher, the emulator and the ctypes bindings agree with the real ACL headers."""

import ctypes
import re
import subprocess

import pytest

from lmcache_ascend.npu import acl
from lmcache_ascend.npu.build import source_dir
from tests.kernels.test_lint import SOURCE, entry_point

pytestmark = pytest.mark.slow

EMULATED = (source_dir() / "emulator/include/acl/acl.h").read_text()
WARNINGS = ["-Wall", "-Wextra", "-Wconversion", "-Wsign-conversion", "-Wshadow", "-Werror"]


@pytest.fixture
def errors_in(real_torch_npu, tmp_path):
    def compile_it(source):
        include = ["-isystem", real_torch_npu / "include", "-I", tmp_path]
        command = ["g++", "-std=c++17", "-fsyntax-only", *WARNINGS, *include, "-xc++", "-"]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        return result.stderr or result.returncode or None

    return compile_it


def test_the_launcher_compiles_without_a_warning(errors_in, tmp_path):
    name, parameters = entry_point(SOURCE)
    arguments = ", ".join(" ".join(words).replace("GM_ADDR", "void*") for words in parameters)
    (tmp_path / f"aclrtlaunch_{name}.h").write_text(  # as CANN generates it
        f'extern "C" uint32_t aclrtlaunch_{name}(uint32_t blockDim, aclrtStream s, {arguments});'
    )
    assert errors_in((source_dir() / "launcher.cpp").read_text()) is None


def test_the_emulator_declares_what_the_real_runtime_does(errors_in):
    functions = re.findall(r"^((?:aclError|const char\*) (\w+)\([^;]*;)", EMULATED, re.MULTILINE)
    constants = re.findall(r"\b(ACL_\w+) (?:= )?(\d\w*)", EMULATED)
    assert len(functions) > 20 < len(constants)
    source = "#include <acl/acl.h>\n#include <acl/error_codes/rt_error_codes.h>\n"
    for declaration, name in functions:
        source += f"namespace emulated {{ {declaration} }}\n"
        source += f"decltype(&emulated::{name}) real_{name} = &::{name};\n"
    source += "".join(f"static_assert({name} == {value});\n" for name, value in constants)
    assert errors_in(source) is None
    assert errors_in(source.replace("size_t capacity, ", "")) is not None


def test_the_bindings_pass_arguments_of_the_right_sizes(errors_in):
    source = """
        #include <acl/acl.h>
        #include <type_traits>
        template <size_t...> struct Sizes;
        template <typename... Types> Sizes<sizeof(Types)...>* Of(aclError (*)(Types...));
    """
    for name, arguments in acl.SIGNATURES.items():
        sizes = ", ".join(str(ctypes.sizeof(argument)) for argument in arguments)
        source += f"static_assert(std::is_same_v<decltype(Of(&{name})), Sizes<{sizes}>*>);\n"
    constants = {
        "ACL_MEMCPY_HOST_TO_DEVICE": acl.HOST_TO_DEVICE,
        "ACL_MEMCPY_DEVICE_TO_HOST": acl.DEVICE_TO_HOST,
        "ACL_HOST_REGISTER_MAPPED": acl._REGISTER_MAPPED,
        "ACL_HOST_REG_PINNED": acl._PINNED,
        "ACL_RT_HAC_TYPE_AIV": acl._VECTOR_CORES,
        "ACL_ERROR_RT_FEATURE_NOT_SUPPORT": acl.NOT_SUPPORTED,
        "ACL_MODEL_RI_CAPTURE_MODE_RELAXED": acl._CAPTURE_MODE_RELAXED,
        "ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED": acl._ALREADY_REGISTERED,
    }
    source += "".join(f"static_assert(({name}) == {n});\n" for name, n in constants.items())
    assert errors_in(source) is None


def test_every_code_with_a_meaning_is_a_real_one(real_torch_npu):
    header = (real_torch_npu / "include/acl/error_codes/rt_error_codes.h").read_text()
    assert acl.MEANINGS.keys() <= set(map(int, re.findall(r"ACL_ERROR_\w+ +(\d+)", header)))
