"""Which expressions of the user's code seem to carry an autograd graph."""

from __future__ import annotations

import ast
import re

from .cell import CellSource
from .nodes import last_name

_MAKES_GRAPH = re.compile(
    r"(?:\w*_)?(?:model|net|network|criterion|loss|loss_fn|loss_func|forward)|cross_entropy"
)
_MODULE_CLASS = (
    r"(?:torch\.)?nn\.[A-Z]|(?:torchvision\.)?models\.[a-z]|timm\.create_model|\S*Model\w*\.from_pretrained"
)
_ENDS_GRAPH = {
    "item",
    "detach",
    "tolist",
    "numpy",
    "float",
    "int",
    "len",
    "size",
    "numel",
    "argmax",
    "argmin",
    "str",
}
_NO_GRAPH_ATTRIBUTES = {"data", "shape", "ndim", "dtype", "device", "grad"}


class AutogradUses:
    """For one part of a cell: the cell itself, or a definition from an earlier one."""

    def __init__(self, cell: CellSource, part: CellSource) -> None:
        self._part = part
        self.users: set[str] = set()  # The functions that call a model, whatever they return.
        self._makers = {variable.name for variable in cell.inherited("Module")}
        self._carriers = {v.name for v in cell.inherited("Tensor") if v.facts.get("requires_grad")}
        self._assignments = _assignments(part)
        defined = [node for source in cell.parts for node in source.nodes(ast.stmt)]
        modules = {
            c.name for c in defined if isinstance(c, ast.ClassDef) and "forward" in map(_own_name, c.body)
        }
        for source in cell.parts:
            for target, value in _assignments(source):
                made = source.dotted(value) if isinstance(value, ast.Call) else ""
                if re.match(_MODULE_CLASS, made) or made.partition(".")[0] in modules:
                    self._makers.add(last_name(target))
                elif source is part and made and "requires_grad=True" in part.text(value):
                    self._carriers |= _names(target)
        self._makers |= {
            name for name, value in cell.passed() if isinstance(value, ast.Name) and value.id in self._makers
        }
        for function in (node for node in defined if isinstance(node, ast.FunctionDef)):
            inner = list(ast.walk(function))
            returned = [node.value for node in inner if isinstance(node, ast.Return) and node.value]
            if any(isinstance(node, ast.Call) and self.made_by(node) for node in inner):
                self.users.add(function.name)
                switched_off = any(last_name(node) in ("no_grad", "inference_mode") for node in inner)
                if returned and not switched_off and not any(_is_plain(value) for value in returned):
                    self._makers.add(function.name)
        for _ in range(4):
            for target, value in self._assignments:
                if self.carried_by(value):
                    self._carriers |= _names(target)

    def made_by(self, call: ast.Call) -> bool:
        name = last_name(call)
        return name in self._makers or bool(_MAKES_GRAPH.fullmatch(name))

    def carried_by(self, node: ast.AST) -> bool:
        if _ends_graph(node) or isinstance(node, (ast.Compare, ast.JoinedStr, ast.Dict, ast.ListComp)):
            return False
        if isinstance(node, (ast.Name, ast.Attribute)) and ast.unparse(node) in self._carriers:
            return True
        if isinstance(node, ast.Call) and self.made_by(node):
            return True
        return any(map(self.carried_by, ast.iter_child_nodes(node)))

    def feeds_backward(self, holder: ast.expr) -> bool:
        needed = {name for call in self._part.calls("backward|grad") for name in _names(call)}
        needed |= {
            name for node in self._part.nodes(ast.Return) if _returns_loss(node) for name in _names(node)
        }
        for _ in range(4):
            needed |= {
                n for target, value in self._assignments if _names(target) & needed for n in _names(value)
            }
        return bool(_names(holder) & needed)


def _assignments(part: CellSource) -> list[tuple[ast.expr, ast.expr]]:
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for node in part.nodes(ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs += zip(target.elts, node.value.elts, strict=False)
            else:
                pairs.append((target, node.value))
    return pairs


def _own_name(statement: ast.stmt) -> str:
    return getattr(statement, "name", "")


def _is_plain(returned: ast.expr) -> bool:
    """Whether a function's result is surely no tensor with a graph."""
    return _ends_graph(returned) or isinstance(returned, (ast.Tuple, ast.Dict, ast.List, ast.Constant))


def _returns_loss(node: ast.Return) -> bool:
    """A caller may differentiate what a function returns, unless the function has done so itself."""
    return node.value is not None and last_name(node.value) == "loss"


def _ends_graph(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node) in _ENDS_GRAPH and not (last_name(node) == "float" and not node.args)
    return isinstance(node, ast.Attribute) and node.attr in _NO_GRAPH_ATTRIBUTES


def _names(node: ast.AST) -> set[str]:
    """Each attribute of `self` counts as a name of its own."""
    if isinstance(node, ast.Attribute) and last_name(node.value) == "self":
        return {f"self.{node.attr}"}
    if isinstance(node, ast.Name):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _names(child)}
