"""Catches in the kernel's source what g++ accepts and only CANN's compiler would refuse."""

import re

import pytest

from lmcache_ascend.npu.build import source_dir

SOURCE = (source_dir() / "copy_planes.cpp").read_text()

_CONTROL = re.compile(r"\s*(if|else|for|while|switch|do)\b")
_POINTER = re.compile(r"(__gm__\s+)?(?:const\s+)?\b(?:\w+_t|void|char|int|float|[A-Z]\w*)\s*\*")
_FORBIDDEN = re.compile(r"\bstd::|\b(?:double|throw|try|new|block_idx|block_num|DataCopy)\b|<<<")


def entry_point(source):
    """Its name and parameters, read as CANN's stub generator reads them: split at spaces."""
    pattern = r'^extern "C" __global__ __aicore__ void (\w+)\(([^)]*)\)'
    name, parameters = re.search(pattern, source, re.MULTILINE).groups()
    return name, [parameter.split() for parameter in parameters.split(",")]


def lint(source):
    code = re.sub(r"//.*", "", source)
    problems = []
    for head in re.findall(r"([^;{}]*\)(?:\s*const)?)\s*\{", code):
        is_function = not _CONTROL.match(head) and head.count("(") == head.count(")")
        if is_function and not re.search(r"__aicore__ inline|__global__ __aicore__", head):
            problems.append(f"no __aicore__: {head.strip()}")
    problems += [f"no __gm__: {found[0]}" for found in _POINTER.finditer(code) if not found[1]]
    problems += [f"forbidden: {word}" for word in _FORBIDDEN.findall(code)]
    if set(re.findall(r"#include\s*(\S+)", code)) != {'"kernel_operator.h"'}:
        problems.append("forbidden: another header")
    if "__global__ __aicore__" in code:
        for words in entry_point(code)[1]:
            if len(words) != 2 or words[0] not in ("GM_ADDR", "uint32_t", "uint64_t"):
                problems.append(f"the stub generator would misread: {' '.join(words)}")
    return problems


def test_the_kernel_is_clean():
    assert lint(SOURCE) == []


@pytest.mark.parametrize("qualifier", ["__aicore__", "__gm__"])
def test_any_one_missing_qualifier_is_caught(qualifier):
    places = [found.span() for found in re.finditer(qualifier + " ", SOURCE)]
    assert len(places) >= 3
    for start, end in places:
        (problem,) = lint(SOURCE[:start] + SOURCE[end:])
        assert problem.startswith(f"no {qualifier}")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("uint32_t toCache) {", "unsigned int toCache) {"),
        ("copy_planes(GM_ADDR table", "copy_planes(__gm__ uint8_t *table"),
        ("a < b ? a : b", "std::min(a, b)"),
        ("DataCopyPad(target", "DataCopy(target"),
        ("const uint64_t cores", "const uint64_t block_num"),
    ],
)
def test_other_mistakes_are_caught(right, wrong):
    assert right in SOURCE
    assert lint(SOURCE.replace(right, wrong))
