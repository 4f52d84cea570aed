"""Minimize does nothing that the failed run did not, with Landlock and without it."""

import os
import socket
import tempfile
import textwrap
from pathlib import Path

import pytest

from ipytriage.experiments import landlock
from ipytriage.experiments.inert import Proof
from ipytriage.experiments.statements import Outline

from ..support.frontend import EVERY_STACK
from ..support.text import dedented

needs_landlock = pytest.mark.skipif(not landlock.is_available(), reason="this system has no Landlock")

SETUP = """
import argparse, ctypes, os, shutil, socket, tempfile
from ipytriage.experiments import landlock
landlock.real_abi = getattr(landlock, "real_abi", landlock._abi)
landlock._abi = landlock.real_abi if {confined} else lambda: 0

data = {data!r}
cfg = {{"out": data}}
args = argparse.Namespace(dry_run=False, address=0)

def crash(address=8):
    if address:
        ctypes.string_at(address)

def clean(args):
    if not args.dry_run:
        shutil.rmtree(data)

def clean_and_crash(cfg):
    shutil.rmtree(cfg["out"], ignore_errors=True)
    crash()

def train(args):
    crash(args.address)
    save()

def save():
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"saved", ("127.0.0.1", {port}))
"""


class World:
    """A folder of the user's, and a socket that hears `save()`, which no confinement of files would stop."""

    def __init__(self, kernel, folder, confined):
        self.kernel, self.data = kernel, folder / "data"
        self.data.mkdir()
        (self.data / "results.txt").write_text("a year of work")
        self.listener = socket.socket(type=socket.SOCK_DGRAM)
        self.listener.bind(("127.0.0.1", 0))
        self.listener.setblocking(False)
        kernel.ok(SETUP.format(confined=confined, data=str(self.data), port=self.listener.getsockname()[1]))

    def fail(self, cell, options=""):
        assert self.kernel.run(f"%%isolate {options}\n{textwrap.dedent(cell).strip()}").error == "CellCrashed"
        self.before = self.files()

    def minimize(self, flags=""):
        self.kernel.ok(f"%triage minimize --yes {flags}")
        return self.kernel.report()["minimal_cell"].partition("\n")[2]

    def notices(self):
        return [notice["code"] for notice in self.kernel.report()["notices"]]

    def files(self):
        return {path: (path.read_bytes(), path.stat().st_mode) for path in self.data.glob("*.*")}

    def assert_unharmed(self):
        assert (self.data / "results.txt").exists() and self.files() == self.before
        with pytest.raises(BlockingIOError):
            self.listener.recv(100)


@pytest.fixture(params=[pytest.param("landlock", marks=needs_landlock), "proof"])
def world(request, shared_kernel, tmp_path):
    made = World(shared_kernel, tmp_path, confined=request.param == "landlock")
    yield made
    made.listener.close()


def only_confined(test):
    return needs_landlock(pytest.mark.parametrize("world", ["landlock"], indirect=True)(test))


only_by_proof = pytest.mark.parametrize("world", ["proof"], indirect=True)


HARMFUL_IF_CUT = {
    "a redirected folder": """
        cfg["out"] = tempfile.mkdtemp()
        shutil.rmtree(cfg["out"])
        crash()
    """,
    "a dry run": """
        args.dry_run = True
        clean(args)
        crash()
    """,
    "a shell command": """
        cfg["out"] = tempfile.mkdtemp()
        !rm -rf {cfg["out"]}
        crash()
    """,
    "a change of directory": """
        os.chdir(data)
        os.chdir(tempfile.mkdtemp())
        os.system("rm -f *.txt")
        crash()
    """,
    "a change of mode": """
        cfg["out"] = tempfile.mkdtemp()
        os.chmod(cfg["out"], 0o700)
        for name in os.listdir(cfg["out"]):
            os.chmod(os.path.join(cfg["out"], name), 0o400)
        crash()
    """,
    "a save after the loop": """
        for step in range(3):
            crash(8 * (step == 2))
        save()
    """,
    "a save inside the loop": """
        for step in range(3):
            crash()
            save()
    """,
    "a save on the same line": "crash(); save()",
    "a save in a finally block": """
        try:
            crash()
        finally:
            save()
    """,
    "a save in an earlier cell's function": """
        args.address = 8
        train(args)
    """,
    "a branch that was not taken": """
        args.dry_run = True
        if not getattr(args, "dry_run"): save()
        crash()
    """,
    "a save under a cell magic": """
        %%time
        !echo a \\
          b
        crash()
        save()
    """,
}


# The proof refuses to drop any call or assignment to a variable of the notebook, so one case stands for each
# kind of statement. `test_what_can_be_proven` has the rest.
BY_PROOF = ["a redirected folder", "a shell command", "a save inside the loop", "a branch that was not taken"]


@pytest.mark.parametrize(
    ("world", "case"),
    [
        *(pytest.param("landlock", case, marks=needs_landlock) for case in HARMFUL_IF_CUT),
        *(("proof", case) for case in BY_PROOF),
    ],
    indirect=["world"],
)
def test_nothing_new_is_done(world, case):
    world.fail(HARMFUL_IF_CUT[case])
    minimal = world.minimize()
    world.assert_unharmed()
    assert "save" not in minimal
    assert world.kernel.run(world.kernel.report()["minimal_cell"]).error == "CellCrashed"
    world.assert_unharmed()


@only_confined
def test_the_same_on_a_fresh_interpreter(world):
    world.fail(HARMFUL_IF_CUT["a redirected folder"] + "    save()", "--backend fresh")
    assert "save" not in world.minimize()
    world.assert_unharmed()


@pytest.mark.parametrize("python", EVERY_STACK[1:])
def test_the_same_on_other_pythons(start_kernel, tmp_path, python):
    world = World(start_kernel(python=python), tmp_path, confined=True)
    with world.listener:
        world.fail("""
            args.dry_run = True
            clean(args)
            args.address = 8
            train(args)
            save()
        """)
        assert world.minimize().endswith("args.address = 8\ntrain(args)\n")
        world.assert_unharmed()


def test_the_minimal_cell_is_itself_harmless(world):
    world.fail("""
        unused = 1
        cfg["out"] = tempfile.mkdtemp()
        clean_and_crash(cfg)
    """)
    assert world.minimize().splitlines() == ['cfg["out"] = tempfile.mkdtemp()', "clean_and_crash(cfg)"]
    world.assert_unharmed()


@only_by_proof
@pytest.mark.parametrize("cell", ["crash(args.address)\nsave()", "train(args)", "%%time\ntrain(args)"])
def test_a_cell_that_no_longer_fails_is_not_run_on(world, cell):
    world.kernel.ok("args.address = 8")
    world.fail(cell)
    world.kernel.ok("args.address = 0")
    result = world.kernel.run("%triage minimize --yes")
    assert "got past the place where it had failed" in result.stderr
    world.assert_unharmed()


def test_the_question_says_which_protection_holds(world):
    world.fail("crash()")
    (question,) = world.kernel.ok("%triage minimize", answers=["n"]).contents("input_request")
    is_confined = world.kernel.evaluate("landlock.is_available()")
    assert ("read-only" in question["prompt"]) == is_confined
    assert ("provably" in question["prompt"]) != is_confined


@only_confined
def test_the_cells_own_writes_are_left_out(world):
    world.kernel.ok("""
        import mmap
        from concurrent.futures import ThreadPoolExecutor
        log = open(f"{data}/log.txt", "a")
        open(f"{data}/table.bin", "wb").write(bytes(8))
        table = mmap.mmap(os.open(f"{data}/table.bin", os.O_RDWR), 8)
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
    """)
    world.fail("""
        print("a line", file=log, flush=True)
        table[0] += 1
        with open(f"{data}/results.txt", "a") as file:
            file.write("more")
        print(file.name)
        pool.submit(lambda: os.write(os.open(f"{data}/results.txt", os.O_WRONLY | os.O_APPEND), b"!")).result()
        os.system(f"echo more >> {data}/results.txt")
        crash()
    """)
    assert world.minimize() == "crash()\n"
    world.assert_unharmed()
    world.kernel.ok("""
        log.close()
        pool.shutdown()
    """)


@only_confined
def test_data_in_shared_memory_is_kept(world):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "cache.bin").write_text("cached")
        world.kernel.ok(f"cfg['out'] = {folder!r}")
        world.fail("""
            cfg["out"] = tempfile.mkdtemp()
            clean_and_crash(cfg)
        """)
        world.minimize()
        assert os.listdir(folder) == ["cache.bin"]


TRUNCATION = """
    import mmap
    unused = 1
    file = open({path}, "r+b")
    file.truncate(8192)
    view = mmap.mmap(file.fileno(), 8192)
    file.truncate(0)
    view[5000]
    save()
"""


@only_confined
def test_a_file_in_the_working_directory_is_written_as_a_copy(world):
    file = world.kernel.folder / "table.bin"
    file.touch()
    world.fail(TRUNCATION.format(path="'table.bin'"))
    file.write_text("restored")
    assert "unused" not in world.minimize()
    assert file.read_text() == "restored"


@only_confined
def test_a_cell_that_must_write_elsewhere_needs_permission(world):
    (world.data / "table.bin").write_text("old")
    world.fail(TRUNCATION.format(path="data + '/table.bin'"))
    (world.data / "table.bin").write_text("restored")
    minimal = world.minimize()
    assert ("unused" in minimal, "save" in minimal) == (True, False)
    assert "minimize-needs-writes" in world.notices()
    assert (world.data / "table.bin").read_text() == "restored"
    assert "unused" not in world.minimize("--allow-writes")
    assert "minimize-careful" in world.notices() and "minimize-needs-writes" not in world.notices()


@only_by_proof
def test_without_landlock_bookkeeping_still_goes(world):
    world.fail("""
        import json
        log, total = [], 0
        cfg["seed"] = 1
        for step in range(5):
            log.append(step)
            total += step
            print(f"step {step}: {sum(log)}")
            crash(8 * (step == 3))
        save()
    """)
    assert world.minimize() == dedented("""
        cfg["seed"] = 1
        for step in range(5):
            crash(8 * (step == 3))

        """)


@pytest.mark.parametrize(
    ("lines", "dropped", "is_proven"),
    [
        (["n = 1", "act()"], [1], True),
        (["names = ['a']", "names.append('b')", "act()"], [1, 2], True),
        (["def unused():", "    act()", "act()"], [1], True),
        (["act()", "act()"], [2], True),
        (["act()", "act()"], [1], False),
        (["cfg['out'] = 'tmp'", "act()"], [1], False),
        (["cfg.dry_run = True", "act()"], [1], False),
        (["os.chdir('tmp')", "act()"], [1], False),
        (["names = ['a']", "names.append('b')", "act(names)"], [2], False),
        (["names = ['a']", "same = names", "same.append('b')", "act(names)"], [2, 3], False),
        (["names = ['a']", "same = names", "same += ['b']", "act(names)"], [2, 3], False),
        (["read_by_act = 'tmp'", "act()"], [1], False),
        (["n = 1", "act(globals())"], [1], False),
        (["first = list(paths)", "act()"], [1], False),
        (["names = !touch lock", "act()"], [1], False),
        (["%cd /tmp", "act()"], [1], False),
        (["import a_module_that_is_not_loaded", "act()"], [1], False),
        (["for n in range(2):", "    act()", "    cfg.clear()"], [3], False),
        (["with saver:", "    act()", "    saver.cancel()"], [3], False),
    ],
)
def test_what_can_be_proven(lines, dropped, is_proven):
    outline = Outline("\n".join(lines))
    proof = Proof(outline, range(10), {"act", "cfg", "paths"}, lambda text: {"read_by_act"})
    statements = [found for found in outline.statements if found.first in dropped]
    assert len(statements) == len(dropped)
    assert proof.allows(statements) == is_proven
