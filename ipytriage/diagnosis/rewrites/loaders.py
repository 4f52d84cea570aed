"""Rewrites of DataLoaders, whether the cell or an earlier one made them."""

import ast
import re
from collections.abc import Iterator

from .cell import CellSource, Edit, argument, integer, keyword, last_name, wrap
from .settings import change_inherited, change_literals, looked_up, named_values, set_keywords

_LOADER = r"\w*DataLoader"
_WORKERS = r"(?:dataloader_)?num_workers"
_WORKERS_POSITION = 5  # `num_workers` is DataLoader's sixth parameter.
_BATCH_SIZE = r"(?:\w+_)?(?:batch_?size|bs|bsz)|chunk_?size"
_BATCH = rf"{_BATCH_SIZE}|(?:(?:train|val|eval|test|micro|mini)_?)?batch"
# DataLoader refuses other values of these parameters when it has no workers.
_NEED_WORKERS = {
    "persistent_workers": "False",
    "prefetch_factor": "None",
    "multiprocessing_context": "None",
    "timeout": "0",
}
_HOLDERS = "dict|list|tuple|partial"  # A report does not say what these hold.
_EVERY_LOADER = """\
from unittest import mock
from torch.utils.data import DataLoader

def without_workers(loader, iterate=DataLoader.__iter__):
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), num_workers=0, timeout=0)
    return iterate(twin)

# The loader is made out of this cell's sight, so every loader does without workers within the block.
with mock.patch.object(DataLoader, "__iter__", without_workers):"""


def without_workers(cell: CellSource) -> str | None:
    lines = [f"{name}.num_workers = {name}.timeout = 0" for name in cell.held(_LOADER)]
    for loader in cell.inherited("DataLoader"):
        if loader.facts.get("num_workers", 1):
            lines.append(f"{loader.name}.num_workers = 0")
            lines += [f"{loader.name}.timeout = 0"] if loader.facts.get("timeout") else []
    return cell.rewrite(_no_workers, lines)


def without_any_workers(cell: CellSource) -> str | None:
    """Patch DataLoader itself, to reach the loaders that a container, an object or a library holds."""
    body = [node for node in cell.tree.body if getattr(node, "module", None) != "__future__"]
    iterated = {last_name(loop.iter) for loop in cell.all_nodes(ast.For)}
    indexed = (node.value for node in cell.all_nodes(ast.Subscript))
    spread = (item.value for item in cell.all_nodes(ast.keyword) if item.arg is None)
    hiding = iterated | set(map(last_name, (*indexed, *spread)))
    hidden = any(variable.name in hiding for variable in cell.inherited(_HOLDERS))
    if not body or (without_workers(cell) and not hidden):
        return None
    return cell.apply(wrap(cell, body[0], body[-1], _EVERY_LOADER))


def _no_workers(cell: CellSource) -> Iterator[Edit]:
    loaders = cell.calls(_LOADER)
    for call in cell.nodes(ast.Call):
        position = _WORKERS_POSITION if call in loaders else None
        count = argument(call, "num_workers", position) or argument(call, "dataloader_num_workers")
        if count is None or integer(count) == 0:
            continue
        yield cell.replace(count, "0")
        for_loader = call in loaders or last_name(call) in ("dict", "partial")
        for name, value in _NEED_WORKERS.items():
            if (for_loader or name != "timeout") and (item := keyword(call, name)):
                yield cell.replace(item.value, value)
            if item := keyword(call, f"dataloader_{name}"):
                yield cell.replace(item.value, value)
    settings = [
        (str(key.value), value)
        for table in cell.nodes(ast.Dict)
        if any(isinstance(key, ast.Constant) and key.value == "num_workers" for key in table.keys)
        for key, value in zip(table.keys, table.values, strict=True)
        if isinstance(key, ast.Constant)
    ]
    for node in cell.nodes(ast.Assign):
        target = node.targets[0]
        if isinstance(target, (ast.Attribute, ast.Subscript)) and last_name(target) != "timeout":
            settings.append((last_name(target), node.value))
    if any(name == "num_workers" for name, _ in settings):
        values = _NEED_WORKERS | {"num_workers": "0"}
        yield from (cell.replace(value, values[name]) for name, value in settings if name in values)


def smaller_batch(cell: CellSource) -> str | None:
    def half(size: int) -> int:
        return max(size // 2, 1) if size > 0 else size

    def literals(part: CellSource) -> Iterator[Edit]:
        yield from change_literals(_BATCH, half)(part)
        for name, value in cell.passed():
            if value in part.parent and re.fullmatch(_BATCH, name) and (size := integer(value)):
                yield part.replace(value, str(half(size)))
        for call in part.calls(_LOADER):
            if len(call.args) > 1 and (size := integer(call.args[1])):
                yield part.replace(call.args[1], str(half(size)))

    def expressions(part: CellSource) -> Iterator[Edit]:
        for call in part.calls(_LOADER):
            size = argument(call, "batch_size", 1)
            if size is not None and not isinstance(size, ast.Constant):
                yield part.replace(size, f"max({part.operand(size)} // 2, 1)")

    def look_ups(part: CellSource) -> list[Edit]:
        sizes = looked_up(part, _BATCH_SIZE)
        return [part.replace(size, f"max({part.text(size)} // 2, 1)") for size in sizes]

    lines = change_inherited(cell, _BATCH, half)
    for loader in cell.inherited("DataLoader"):
        size, name = loader.facts.get("batch_size"), loader.name
        if type(size) is int and size > 1:
            # DataLoader refuses a plain assignment to batch_size; its batch sampler does the batching.
            lines.append(f'{name}.batch_sampler.batch_size = vars({name})["batch_size"] = {half(size)}')
    return cell.rewrite(literals, lines) or cell.rewrite(expressions) or cell.rewrite(look_ups)


def less_prefetching(cell: CellSource) -> str | None:
    def edits(part: CellSource) -> Iterator[Edit]:
        for call in part.calls(_LOADER):
            count = argument(call, "num_workers", _WORKERS_POSITION)
            if count is not None and integer(count) != 0:
                yield part.replace(count, "1")
                yield part.set_argument(call, "prefetch_factor", "1")

    loaders = [loader.name for loader in cell.inherited("DataLoader") if loader.facts.get("num_workers")]
    return cell.rewrite(edits, [f"{name}.num_workers = {name}.prefetch_factor = 1" for name in loaders])


def without_pinning(cell: CellSource) -> str | None:
    loaders = [loader.name for loader in cell.inherited("DataLoader") if loader.facts.get("pin_memory")]
    lines = [f"{name}.pin_memory = False" for name in loaders]
    return cell.rewrite(set_keywords("pin_memory", "False"), lines)


def copy_kept_batches(cell: CellSource) -> str | None:
    """Copy each batch that is kept, because one from a worker holds a descriptor and shared memory."""

    def edits(part: CellSource) -> Iterator[Edit]:
        for call in part.calls("append|extend"):
            loops = [node for node in part.ancestors(call) if isinstance(node, ast.For)]
            if len(call.args) == 1 and _holds(call.args[0], [loop.target for loop in loops]):
                yield part.replace(call.args[0], f"deepcopy({part.text(call.args[0])})")
        for node in part.nodes(ast.ListComp):
            batches = [source.target for source in node.generators if _is_loader(cell, part, source.iter)]
            if _holds(node.elt, batches):
                yield part.replace(node.elt, f"deepcopy({part.text(node.elt)})")
        for call in part.calls("list|tuple"):
            if len(call.args) == 1 and _is_loader(cell, part, call.args[0]):
                yield part.replace(call.args[0], f"map(deepcopy, {part.text(call.args[0])})")

    return cell.rewrite(edits, needs=["from copy import deepcopy"]) if _uses_workers(cell) else None


def _is_loader(cell: CellSource, part: CellSource, node: ast.expr) -> bool:
    names = part.assigned_from(_LOADER) | {loader.name for loader in cell.inherited("DataLoader")}
    return node in part.calls(_LOADER) or last_name(node) in names


def _holds(node: ast.expr, targets: list[ast.expr]) -> bool:
    """Whether the expression keeps one of the loops' target variables, or a part of one, as it is."""
    if isinstance(node, (ast.Tuple, ast.List)):
        return any(_holds(item, targets) for item in node.elts)
    if isinstance(node, ast.Subscript):
        return _holds(node.value, targets)
    names = {name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)}
    return isinstance(node, ast.Name) and node.id in names


def _uses_workers(cell: CellSource) -> bool:
    counts = [value for part in cell.parts for value in named_values(part, _WORKERS)]
    counts += [arg for call in cell.all_calls(_LOADER) for arg in call.args[_WORKERS_POSITION:][:1]]
    earlier = any(loader.facts.get("num_workers") for loader in cell.inherited("DataLoader"))
    return earlier or any(integer(count) != 0 for count in counts)


def dataset_per_worker(cell: CellSource) -> str | None:
    """Make each worker build the dataset again, so that it uses its own handles and not its parent's."""
    classes = {node.name for node in cell.all_nodes(ast.ClassDef)}
    made = {last_name(node.targets[0]): node.value for node in cell.nodes(ast.Assign)}
    edits = []
    for call in cell.calls(_LOADER):
        dataset = argument(call, "dataset", 0)
        dataset = made.get(dataset.id) if isinstance(dataset, ast.Name) else dataset
        own = isinstance(dataset, ast.Call) and last_name(dataset) in classes
        if dataset and own and not keyword(call, "worker_init_fn") and _uses_workers(cell):
            rebuild = f"lambda _: vars(get_worker_info().dataset).update(vars({cell.text(dataset)}))"
            edits.append(cell.set_argument(call, "worker_init_fn", rebuild))
    return cell.apply(edits, ["from torch.utils.data import get_worker_info"]) if edits else None
