"""Rewrites of the loops and datasets through which items reach the line that failed."""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...report import Frame
from .cell import CellSource, Edit, argument, last_name

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAPS = "map|imap|imap_unordered|starmap"
_REPLACE = """\
def {name}_without_bad_items(self, index, get_item={name}.__getitem__):
    return get_item(self, {neighbour} if index == {index} else index)

{name}.__getitem__ = {name}_without_bad_items"""


@dataclass(frozen=True)
class Loop:
    """A `for` statement, a comprehension or a pool's map, with the expression that gives its items."""

    part: CellSource
    items: ast.expr
    is_map: bool = False  # A pool takes all the items at once, so its progress through them tells nothing.

    @property
    def source(self) -> str:
        start = self.part.starts[self.items.lineno - 1]
        return self.part.source[start : self.part.line_end(start)].strip()

    def wrapped(self, template: str) -> Edit:
        """Replace the loop's items by the template, in which {} stands for them."""
        return self.part.replace(self.items, template.replace("{}", self.part.as_argument(self.items), 1))


def running_loops(cell: CellSource, frames: Sequence[Frame]) -> list[Loop]:
    """Find the loops around the frames' lines, outermost first. The frames come innermost first."""
    found: list[Loop] = []
    for frame in reversed(frames):
        for part in cell.parts:
            nodes = (node for node in part.parent if isinstance(node, (ast.For, ast.Call, *_COMPREHENSIONS)))
            for node in sorted((node for node in nodes if part.ran(node, [frame])), key=part.span):
                found += [loop for loop in _loops_of(part, node) if loop not in found]
    return found


def _loops_of(part: CellSource, node: ast.AST) -> list[Loop]:
    if isinstance(node, ast.For):
        return [Loop(part, node.iter)]
    if isinstance(node, _COMPREHENSIONS):
        return [Loop(part, one.iter) for one in node.generators if not one.is_async]
    if isinstance(node, ast.Call) and re.fullmatch(_MAPS, last_name(node)) and len(node.args) == 2:
        return [Loop(part, node.args[1], is_map=True)]
    return []


def with_loops(
    cell: CellSource, edits: Callable[[Loop], Edit], loops: Sequence[Loop], needs: Sequence[str]
) -> str | None:
    return cell.rewrite(lambda part: [edits(loop) for loop in loops if loop.part is part], needs=needs)


def _bad_loop(cell: CellSource) -> Loop | None:
    cause = cell.cause
    if not (cause and cause.item) or cause.item.dataset:
        return None
    return next((loop for loop in running_loops(cell, cell.frames) if loop.source == cause.source), None)


def skip_item(cell: CellSource) -> str | None:
    item = cell.cause.item if cell.cause else None
    if item and (loop := _bad_loop(cell)):
        others = f"(item for number, item in enumerate({{}}) if number != {item.index})"
        return with_loops(cell, lambda loop: loop.wrapped(others), [loop], ())
    if not (item and item.dataset) or not (datasets := _loaded_datasets(cell, item.dataset)):
        return None
    helper = (
        "def without_bad_items(dataset):\n"
        f"    return Subset(dataset, [index for index in range(len(dataset)) if index != {item.index}])\n"
    )
    edits = [cell.replace(one, f"without_bad_items({cell.text(one)})") for one in datasets]
    return cell.apply(edits, ["from torch.utils.data import Subset", "", helper])


def replace_item(cell: CellSource) -> str | None:
    """Patch a dataset whose loader is made elsewhere, or that reaches its loader through another dataset."""
    item = cell.cause.item if cell.cause else None
    if not (item and item.dataset) or skip_item(cell):
        return None
    neighbour = item.index - 1 if item.index else 1
    patch = _REPLACE.format(name=item.dataset, index=item.index, neighbour=neighbour)
    own = next((node for node in cell.tree.body if getattr(node, "name", None) == item.dataset), None)
    if own:
        return cell.apply([cell.append_line(own, f"\n{patch}")])
    return cell.apply(first=[patch, ""])


def list_items(cell: CellSource) -> str | None:
    item, needs = cell.cause.item if cell.cause else None, cell.imports("ipytriage")
    if (loop := _bad_loop(cell)) and not loop.is_map:
        return with_loops(cell, lambda loop: loop.wrapped("ipytriage.try_each({})"), [loop], needs)
    if loop and loop.part is cell and isinstance(call := cell.parent[loop.items], ast.Call):
        spread = "*" if last_name(call) == "starmap" else ""
        body = f"{cell.operand(call.args[0])}({spread}item)"
        trial = f"for item in ipytriage.try_each({cell.text(loop.items)}):\n    {body}"
        return _instead_of_failure(cell, trial, needs)
    if item and item.dataset and (dataset := _dataset_expression(cell, item.dataset)):
        trial = f"tried = {dataset}\nfor index in ipytriage.try_each(range(len(tried))):\n    tried[index]"
        return _instead_of_failure(cell, trial, needs)
    return None


def _instead_of_failure(cell: CellSource, code: str, needs: Sequence[str]) -> str | None:
    """Replace the statement that failed, and all that follows it, by this code."""
    definitions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    for node in cell.tree.body:
        if not isinstance(node, definitions) and cell.ran(node, cell.frames):
            return cell.apply([Edit(cell.span(node)[0], len(cell.source), code)], needs)
    return None


def _instances(cell: CellSource, name: str) -> set[str]:
    """Find the variables that hold an instance of this class."""
    made = (node for node in cell.nodes(ast.Assign) if isinstance(node.value, ast.Call))
    own = {last_name(node.targets[0]) for node in made if last_name(node.value) == name}
    return own | {variable.name for variable in cell.inherited(re.escape(name))}


def _loaded_datasets(cell: CellSource, name: str) -> list[ast.expr]:
    """Find the instance that the cell gives to a DataLoader. If there are two, whose item is bad is unknown."""
    given = filter(None, (argument(call, "dataset", 0) for call in cell.calls(r"\w*DataLoader")))
    own = _instances(cell, name)
    found = [one for one in given if last_name(one) == name or (isinstance(one, ast.Name) and one.id in own)]
    return found if len(set(map(ast.dump, found))) == 1 else []


def _dataset_expression(cell: CellSource, name: str) -> str | None:
    """Name the bad dataset itself if the cell has a name for it, or else the only one that is being loaded."""
    if datasets := _loaded_datasets(cell, name):
        return cell.text(datasets[0])
    loaders = cell.inherited("DataLoader")
    direct = [f"{one.name}.dataset" for one in loaders if str(one.facts.get("dataset")).endswith(f".{name}>")]
    given = filter(None, (argument(call, "dataset", 0) for call in cell.calls(r"\w*DataLoader")))
    any_kind = [*map(cell.text, given), *(f"{one.name}.dataset" for one in loaders)]
    return next(iter(direct or sorted(_instances(cell, name)) or any_kind[: len(any_kind) == 1]), None)
