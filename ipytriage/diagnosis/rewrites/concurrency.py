"""Rewrites of threads, pools and start methods."""

import ast
import re
from collections.abc import Iterator

from .cell import SIMPLE_STATEMENTS, CellSource, Edit, argument, integer, last_name, wrap
from .settings import change_inherited, change_literals, looked_up, named_values

_COUNT = (
    r"(?:n|nb|num|max|number_of)_?(?:threads?|workers?|jobs|replicas|procs?|processes|devices|shards)"
    r"|threads|workers|replicas|(?:thread|worker|replica)_?count|parallelism|concurrency"
)
_POOL_SIZES = {
    "ThreadPoolExecutor": "max_workers",
    "ProcessPoolExecutor": "max_workers",
    "ThreadPool": "processes",
    "Pool": "processes",
    "Parallel": "n_jobs",
}
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Lambda)


def one_thread(cell: CellSource) -> str | None:
    """Give each pool one worker, and set whatever counts the threads to 1."""
    sizes = _thread_counts(cell)
    counts = "|".join([_COUNT, *(size.id for size in sizes if isinstance(size, ast.Name))])

    def one(count: int) -> int:
        return 1 if count else 0

    def edits(part: CellSource) -> Iterator[Edit]:
        yield from change_literals(counts, one)(part)
        yield from (part.replace(size, "1") for size in sizes if size in part.parent and integer(size))
        for pool, size in _POOL_SIZES.items():
            yield from (part.set_argument(call, size, "1", 0) for call in part.calls(pool))
        for value in named_values(part, _COUNT):
            counted = any(last_name(node) in ("cpu_count", "device_count") for node in ast.walk(value))
            if isinstance(value, ast.UnaryOp) or counted:
                yield part.replace(value, "1")

    lines = change_inherited(cell, counts, one)
    for pool in cell.inherited("ThreadPoolExecutor|ThreadPool"):
        lines.append(f"{pool.name} = type({pool.name})(1)")

    def look_ups(part: CellSource) -> list[Edit]:
        return [part.replace(node, "1") for node in looked_up(part, _COUNT) if "_" in last_name(node)]

    return cell.rewrite(edits, lines) or cell.rewrite(look_ups)


def _thread_counts(cell: CellSource) -> list[ast.expr]:
    """Find the sizes of barriers and of the split of work among threads, and the arguments that they come from."""
    sizes = [size for call in cell.all_calls("Barrier") if (size := argument(call, "parties", 0))]
    if cell.all_calls("Thread"):
        for call in cell.all_calls("chunk|tensor_split|array_split"):
            position = 1 if cell.dotted(call).rpartition(".")[0] in ("torch", "numpy", "np") else 0
            sizes += call.args[position : position + 1]
    names = {size.id for size in sizes if isinstance(size, ast.Name)}
    return sizes + [value for name, value in cell.passed() if name in names or re.fullmatch(_COUNT, name)]


def threads_in_turn(cell: CellSource) -> str | None:
    """Join each thread as soon as it has started."""

    def edits(part: CellSource) -> Iterator[Edit]:
        for call in part.calls("start") if part.calls("join") else ():
            if call.args or not isinstance(call.func, ast.Attribute) or isinstance(call.func.value, ast.Call):
                continue
            around, join = part.parent[call], f"{part.text(call.func.value)}.join()"
            if isinstance(around, ast.Expr):
                yield part.append_line(around, join)
            elif isinstance(around, ast.ListComp):
                yield part.replace(call, f"{part.text(call)} or {join}")

    threaded = cell.inherited("Thread") or cell.all_calls("Thread")
    return cell.rewrite(edits) if threaded else None


def lock_the_call(cell: CellSource) -> str | None:
    """Run the line that crashed under a lock."""

    def edits(part: CellSource) -> Iterator[Edit]:
        for node in part.nodes(ast.stmt):
            inside = isinstance(node, SIMPLE_STATEMENTS) and part.is_inside(node, (ast.FunctionDef,))
            if inside and part.ran(node, cell.frames[:1]) and part.indentation(node):
                yield from wrap(part, node, node, "with native_lock:")

    return cell.rewrite(edits, needs=[*cell.imports("threading"), "native_lock = threading.RLock()"])


def one_torch_thread(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> list[Edit]:
        return [part.replace(call.args[0], "1") for call in part.calls("set_num_threads") if call.args]

    calls = [call for call in cell.calls("set_num_threads") if call.args]
    on_top = any(cell.parent[call] in cell.tree.body[:1] for call in calls)
    return cell.rewrite(edits, [] if on_top else [*cell.imports("torch"), "torch.set_num_threads(1)"])


def threads_for_processes(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> Iterator[Edit]:
        for call in part.calls("Pool"):
            if not argument(call, "maxtasksperchild"):
                yield part.replace(call.func, "ThreadPool")
        for call in part.calls("ProcessPoolExecutor"):
            size = argument(call, "max_workers", 0)
            if not argument(call, "initializer"):
                yield part.replace(call, f"ThreadPoolExecutor({part.text(size) if size else ''})")

    needs = {
        "Pool": "from multiprocessing.pool import ThreadPool",
        "ProcessPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
    }
    used = [line for name, line in needs.items() if cell.all_calls(name)]
    return cell.rewrite(edits, needs=used)


def spawn_workers(cell: CellSource) -> str | None:
    """Use spawn only if workers run imported code, since a spawned process cannot find what a notebook defines."""
    own_objects = any(name.startswith("__main__.") for v in cell.variables for name in v.types)
    if own_objects or cell.definitions or any(isinstance(node, _DEFINITIONS) for node in cell.parent):
        return None
    edits = [
        cell.replace(node, '"spawn"')
        for node in cell.nodes(ast.Constant)
        if node.value == "fork" and isinstance(cell.parent[node], (ast.Call, ast.keyword))
    ]
    default = [*cell.imports("multiprocessing"), 'multiprocessing.set_start_method("spawn", force=True)']
    return cell.apply(edits) or cell.apply(first=default)


def reentrant_locks(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> Iterator[Edit]:
        for call in part.calls("Lock"):
            if part.dotted(call) in ("Lock", "threading.Lock"):
                yield part.replace(call.func, "threading.RLock")

    lines = [f"{lock.name} = threading.RLock()" for lock in cell.inherited("lock")]
    return cell.rewrite(edits, lines, needs=cell.imports("threading"))


def barrier_timeouts(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> list[Edit]:
        return [part.set_argument(c, "timeout", "5", 2) for c in part.calls("Barrier") if len(c.args) < 3]

    return cell.rewrite(edits)


def join_daemon_threads(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> Iterator[Edit]:
        for value in named_values(part, "daemon"):
            if isinstance(value, ast.Constant) and value.value is True:
                yield part.replace(value, "False")

    return cell.rewrite(edits)


def resumable_loop(cell: CellSource) -> str | None:
    """Make the cell's main loop resume after its last finished iteration."""
    loops = [(part, node) for part in cell.parts for node in sorted(part.nodes(ast.For), key=part.span)]
    # The main loop is the outermost one that was running, or else the cell's longest.
    running = ((part, loop) for frame in cell.frames[::-1] for part, loop in loops if part.ran(loop, [frame]))
    own = [(part, loop) for part, loop in loops if loop in cell.tree.body]
    chosen = next(running, None) or max(own, key=lambda pair: len(cell.text(pair[1])), default=None)
    if chosen is None or cell.all_calls("resumable"):
        return None
    home, loop = chosen
    edit = home.replace(loop.iter, f"ipytriage.resumable({home.as_argument(loop.iter)})")
    return cell.rewrite(lambda part: [edit] if part is home else [], needs=cell.imports("ipytriage"))
