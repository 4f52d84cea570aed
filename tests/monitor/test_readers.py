"""A truncated, garbled or stripped library, or a smashed stack, gives less and never an exception."""

import ctypes
import os
import random
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipytriage.common.maps import read_maps
from ipytriage.monitor.native.dwarf import DW_OP_breg0, DW_OP_deref, MalformedError, evaluate, find_rule
from ipytriage.monitor.native.elf import embedded_symbols, function_names, read_header
from ipytriage.monitor.native.images import Images
from ipytriage.monitor.native.machine import AARCH64, PC, THIS, X86_64
from ipytriage.monitor.native.memory import RemoteMemory
from ipytriage.monitor.native.unwind import unwind
from ipytriage.monitor.stacks.python_reader import Interpreter, PythonThread

from ..support.processes import compile_library
from ..support.text import dedented

pytestmark = pytest.mark.quick

SOURCE = dedented("""
    static __attribute__((noinline)) int hidden(int *p) { return *p; }
    int shown(int *p) { return hidden(p) + 1; }
    """)
QUICK = settings(derandomize=True, max_examples=150, deadline=None)


def reader(data):
    return lambda offset, size: data[offset : offset + size] if offset >= 0 else b""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = compile_library(tmp_path_factory.mktemp("elf"), "small", SOURCE)
    symbols = [line.split() for line in subprocess.check_output(["nm", path], text=True).splitlines()]
    return path, {row[2].partition(".")[0]: int(row[0], 16) for row in symbols if len(row) == 3}


def describe(data, address):
    header = read_header(reader(data))
    rule = header.unwind_table and find_rule(reader(data), header.unwind_table, address)
    embedded_symbols(reader(data))
    return rule and rule.start, function_names(reader(data), {(address, rule.start if rule else None)}).get(
        address
    )


def test_a_stripped_library_has_rules_and_no_wrong_names(library, tmp_path):
    path, symbols = library
    start, name = describe(path.read_bytes(), symbols["hidden"] + 1)
    assert (start, name.partition(".")[0]) == (symbols["hidden"], "hidden")
    subprocess.run(["strip", "-o", tmp_path / "bare.so", path], check=True)
    stripped = (tmp_path / "bare.so").read_bytes()
    assert describe(stripped, symbols["hidden"] + 1) == (symbols["hidden"], None)
    assert describe(stripped, symbols["shown"] + 1) == (symbols["shown"], "shown")


@QUICK
@given(seed=st.integers(), cut=st.floats(0, 3))
def test_a_damaged_library(library, seed, cut):
    path, symbols = library
    data, rng = bytearray(path.read_bytes()), random.Random(seed)
    meaningful = [index for index, byte in enumerate(data) if byte]
    for index in rng.sample(meaningful, rng.choice([1, 10, 100])):
        data[index] = rng.choice([0, 255, rng.randrange(256)])
    start, name = describe(bytes(data[: int(len(data) * cut)]), symbols["shown"] + 1)
    assert not start or start <= symbols["shown"] + 1
    assert name is None or isinstance(name, str)


@QUICK
@given(st.binary(max_size=12))
def test_any_expression_ends(code):
    try:
        assert 0 <= evaluate(code, {7: 4096}, lambda address: address // 2, 1) < 2**64
    except MalformedError:
        assert code


def test_an_expression_that_realigns_the_stack():
    assert evaluate(bytes([DW_OP_breg0 + 6, -8 & 0x7F, DW_OP_deref]), {6: 1000}, {992: 4242}.get) == 4242


@QUICK
@given(seed=st.integers(), machine=st.sampled_from([X86_64, AARCH64]))
def test_a_stack_of_rubbish_ends(seed, machine):
    rng, memory = random.Random(seed), RemoteMemory(os.getpid())
    images, stack = Images(os.getpid(), read_maps(os.getpid()), memory), (ctypes.c_uint64 * 400)()
    code = [rng.randrange(part.start, part.end) for part in images.maps.code()[:30]]
    stack[:] = [
        rng.choice([rng.choice(code), ctypes.addressof(stack) + 8 * rng.randrange(400), 0]) for _ in stack
    ]
    registers = dict.fromkeys(THIS.places | machine.places, ctypes.addressof(stack)) | {PC: rng.choice(code)}
    assert 1 <= len(unwind(registers, machine, images, memory)) < 5000
    interpreter = Interpreter.of(images.maps, memory)
    assert len(interpreter.runs(PythonThread(ctypes.addressof(stack), 0, 0, False))) < 5000
    memory.close()


@pytest.mark.parametrize(("machine", "header"), [(THIS, "asm/unistd.h"), (AARCH64, "asm-generic/unistd.h")])
def test_the_numbers_of_system_calls_are_those_of_the_headers(machine, header):
    source = f"#include <{header}>\n" + "".join(f'"{name}" __NR_{name}\n' for name in machine.calls)
    expanded = subprocess.check_output(["cc", "-E", "-P", "-"], input=source, text=True)
    numbers = {name: int(number) for name, number in re.findall(r'"(\w+)" (\d+)', expanded)}
    assert len(numbers) > 20  # Old headers lack the newest calls.
    assert numbers.items() <= machine.calls.items()


CHURN = """
import marshal
code = marshal.dumps(compile("for i in range(300): pass", "/lib/python3.11/a_file_of_a_library.py", "exec"))
print(flush=True)
while True:
    exec(marshal.loads(code))
    junk = [bytes(size) for size in range(20, 80)]
"""


def test_code_that_is_freed_while_it_is_read_gives_no_garbage():
    with subprocess.Popen([sys.executable, "-c", CHURN], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with RemoteMemory(process.pid) as memory:
                first = Interpreter.of(read_maps(process.pid), memory)
                looks = (first.again() for _ in range(10_000))
                files = {
                    f.code.file for look in looks for thread in look.threads() for f in look.frames(thread)
                }
        finally:
            process.kill()
    assert "<string>" in files
    assert [file for file in files if "\0" in file] == []
