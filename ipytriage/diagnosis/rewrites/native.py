"""Rewrites of how the cell uses mappings, recursion and C libraries."""

import ast
from collections.abc import Iterator

from .cell import SIMPLE_STATEMENTS, CellSource, Edit, argument, last_name
from .settings import set_keywords

_WRITING_MODES = ("w+", "r+", "write", "readwrite")
_LOADS = ("numpy.load", "np.load", "joblib.load")
_MAKE_AGAIN = """\
for earlier in [{}]:  # These were made before the checks were on.
    if earlier.layout == torch.sparse_coo:
        torch.sparse_coo_tensor(earlier._indices(), earlier._values(), earlier.shape)
    elif earlier.layout == torch.sparse_csr:
        torch.sparse_csr_tensor(earlier.crow_indices(), earlier.col_indices(), earlier.values(), earlier.shape)"""
_ON_LARGE_STACK = """
def on_large_stack(function):
    previous = threading.stack_size(2**30)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()
    finally:
        threading.stack_size(previous)
"""


def without_mmap(cell: CellSource) -> str | None:
    """Replace read-only mappings by copies in memory."""

    def edits(part: CellSource) -> Iterator[Edit]:
        for item in part.nodes(ast.keyword):
            writes = isinstance(item.value, ast.Constant) and item.value.value in _WRITING_MODES
            if item.arg == "mmap_mode" and not writes:
                yield part.replace(item.value, "None")
            elif item.arg in ("mmap", "memory_map", "use_mmap"):
                yield part.replace(item.value, "False")
        for call in part.calls("load"):
            mode = argument(call, "mmap_mode", 1)
            if isinstance(mode, ast.Constant) and mode.value in ("r", "c") and part.dotted(call) in _LOADS:
                yield part.replace(mode, "None")
        for call in part.calls("(?:open_)?memmap"):
            mode = argument(call, "mode", 1 if part.dotted(call).endswith("open_memmap") else 2)
            if isinstance(mode, ast.Constant) and mode.value not in _WRITING_MODES:
                yield part.replace(call, f"{part.text(call)}.copy()")

    arrays = [array.name for array in cell.inherited("memmap") if array.facts.get("mode") in ("r", "c")]
    return cell.rewrite(edits, [f"{name} = {name}.copy()" for name in arrays])


def copy_on_write(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> Iterator[Edit]:
        modes = [item.value for item in part.nodes(ast.keyword) if item.arg == "mmap_mode"]
        modes += filter(None, (argument(call, "mode", 2) for call in part.calls("memmap")))
        return (part.replace(mode, '"c"') for mode in modes if getattr(mode, "value", None) == "r")

    return cell.rewrite(edits)


def copy_first(cell: CellSource) -> str | None:
    """Copy the variable in read-only memory just before the statement that wrote to it."""
    flaw = next((flaw for flaw in cell.flaws if flaw.kind == "read-only" and flaw.name.isidentifier()), None)
    if flaw is None or not cell.frames:
        return None
    method = "clone" if "device=" in cell.frames[0].locals.get(flaw.name, "") else "copy"

    def edits(part: CellSource) -> Iterator[Edit]:
        for node in part.nodes(ast.stmt):
            wrote = isinstance(node, SIMPLE_STATEMENTS) and part.ran(node, cell.frames[:1])
            if wrote and (margin := part.indentation(node)) is not None:
                start = part.span(node)[0]
                yield Edit(start, start, f"{flaw.name} = {flaw.name}.{method}()\n{margin}")

    return cell.rewrite(edits)


def default_recursion_limit(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> list[Edit]:
        return [part.replace(call.args[0], "3000") for call in part.calls("setrecursionlimit") if call.args]

    return cell.rewrite(edits) or cell.apply(first=[*cell.imports("sys"), "sys.setrecursionlimit(3000)"])


def on_a_large_stack(cell: CellSource) -> str | None:
    """Run the cell's call that overflowed in a thread with a stack of 1 GiB."""
    needs = [*cell.imports("threading"), "from concurrent.futures import ThreadPoolExecutor", _ON_LARGE_STACK]
    for node in cell.nodes(ast.stmt):
        if not isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)) or not node.value:
            continue
        if any(isinstance(part, (ast.Await, ast.NamedExpr)) for part in ast.walk(node)):
            continue
        nested = cell.is_inside(node, (ast.FunctionDef, ast.ClassDef))
        calls = any(isinstance(part, ast.Call) for part in ast.walk(node))
        if calls and not nested and cell.ran(node, cell.frames):
            value = cell.text(node.value) if isinstance(node.value, ast.Call) else cell.operand(node.value)
            return cell.apply([cell.replace(node.value, f"on_large_stack(lambda: {value})")], needs)
    return None


def release_the_gil(cell: CellSource) -> str | None:
    """Call a PyDLL's functions, which keep the GIL, through a CDLL of the same library, which releases it."""
    libraries = {library.name for library in cell.inherited("PyDLL")} - {"pythonapi"}

    def held(part: CellSource) -> list[ast.Attribute]:
        functions = (call.func for call in part.nodes(ast.Call))
        return [f for f in functions if isinstance(f, ast.Attribute) and last_name(f.value) in libraries]

    def edits(part: CellSource) -> list[Edit]:
        opened = [part.replace(call.func, "ctypes.CDLL") for call in part.calls("PyDLL")]
        return opened + [part.replace(function, f"{function.attr}_without_gil") for function in held(part)]

    lines = cell.imports("ctypes")
    for part in cell.parts:
        for function in held(part):
            name, old = f"{function.attr}_without_gil", part.text(function)
            lines += [
                f"{name} = ctypes.CDLL({part.text(function.value)}._name).{function.attr}",
                f"{name}.argtypes, {name}.restype = {old}.argtypes, {old}.restype",
            ]
    return cell.rewrite(edits, needs=dict.fromkeys(lines))


def keep_the_gil(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> list[Edit]:
        return [part.replace(call.func, "ctypes.PyDLL") for call in part.calls("CDLL")]

    return cell.rewrite(edits, needs=cell.imports("ctypes"))


def torch_first(cell: CellSource) -> str | None:
    imports = [node for node in cell.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    if not imports or cell.text(imports[0]).split()[1].partition(".")[0] == "torch":
        return None
    return cell.apply(first=["import torch  # Before any library that brings its own runtimes."])


def check_sparse_tensors(cell: CellSource) -> str | None:
    """Turn the checks on. They run when a tensor is made, so one from an earlier cell is made again."""
    lines = [*cell.imports("torch"), "torch.sparse.check_sparse_tensor_invariants.enable()"]
    tensors = [tensor.name for tensor in cell.inherited("Tensor")]
    if tensors and not cell.all_calls(r"sparse_\w+_tensor|to_sparse\w*"):
        lines.append(_MAKE_AGAIN.format(", ".join(tensors)))
    if "check_sparse_tensor_invariants" in cell.source:
        return None
    return cell.rewrite(set_keywords("check_invariants", "True"), lines)
