"""Changes a named setting wherever the cell or an earlier one gives it a value."""

import ast
import re
from collections.abc import Callable, Iterator

from .cell import CellSource, Edit, Editor, Rewrite, integer, last_name


def named_values(cell: CellSource, pattern: str) -> Iterator[ast.expr]:
    """Find the values that a keyword, an assignment, a dictionary or a default gives to a matching name."""
    pairs: list[tuple[str, ast.expr | None]] = [(k.arg or "", k.value) for k in cell.nodes(ast.keyword)]
    pairs += [(last_name(node.target), node.value) for node in cell.nodes(ast.AnnAssign)]
    pairs += [(last_name(target), value) for target, value in cell.assignments()]
    for table in cell.nodes(ast.Dict):
        keys = (str(key.value) if isinstance(key, ast.Constant) else "" for key in table.keys)
        pairs += zip(keys, table.values, strict=True)
    for signature in cell.nodes(ast.arguments):
        names = [item.arg for item in (*signature.posonlyargs, *signature.args)]
        pairs += zip(reversed(names), reversed(signature.defaults), strict=False)
        pairs += zip((item.arg for item in signature.kwonlyargs), signature.kw_defaults, strict=True)
    return (value for name, value in pairs if value and re.fullmatch(pattern, name, re.IGNORECASE))


def looked_up(cell: CellSource, pattern: str) -> list[ast.Subscript]:
    """Find reads such as `config["batch_size"]`, for a dictionary whose contents the report does not have."""
    reads = (node for node in cell.nodes(ast.Subscript) if isinstance(node.ctx, ast.Load))
    return [node for node in reads if re.fullmatch(pattern, last_name(node), re.IGNORECASE)]


def change_literals(pattern: str, change: Callable[[int], int]) -> Editor:
    def edits(cell: CellSource) -> Iterator[Edit]:
        for value in named_values(cell, pattern):
            if (number := integer(value)) is not None and change(number) != number:
                yield cell.replace(value, str(change(number)))

    return edits


def change_inherited(cell: CellSource, pattern: str, change: Callable[[int], int]) -> list[str]:
    """Write assignments that change the matching variables from earlier cells, and attributes that are read."""
    read = {part.text(node) for part in cell.parts for node in part.nodes(ast.Attribute)}
    lines = []
    for variable in cell.inherited():
        attributes = {f"{variable.name}.{key}": fact for key, fact in variable.facts.items()}
        numbers = {target: fact for target, fact in attributes.items() if target in read}
        if "builtins.int" in variable.types:
            numbers = {variable.name: variable.facts.get("value", variable.facts.get("real"))}
        elif any(name.endswith(".DataLoader") for name in variable.types):
            continue
        for target, number in numbers.items():
            named = re.fullmatch(pattern, target.rpartition(".")[2], re.IGNORECASE)
            if named and type(number) is int and change(number) != number:
                lines.append(f"{target} = {change(number)}")
    return lines


def set_keywords(name: str, value: str) -> Editor:
    return lambda cell: [
        cell.replace(item.value, value) for item in cell.nodes(ast.keyword) if item.arg == name
    ]


def run_first(module: str, line: str) -> Rewrite:
    """Make the rewrite that puts a line which uses `module` at the top of the cell."""
    return lambda cell: None if line in cell.source else cell.apply(first=[*cell.imports(module), line])
