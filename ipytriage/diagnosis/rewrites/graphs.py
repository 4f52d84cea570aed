"""Guesses which expressions of the user's code carry an autograd graph."""

import ast
import re

from .cell import CellSource, last_name

_MAKES_GRAPH = re.compile(
    r"(?:\w*_)?(?:model|net|network|criterion|loss|loss_fn|loss_func|forward)|cross_entropy"
)
_MODULE_CLASS = (
    r"(?:torch\.)?nn\.[A-Z]|(?:torchvision\.)?models\.[a-z]|timm\.create_model|\S*Model\w*\.from_pretrained"
)
_ENDS_GRAPH = re.compile(r"item|detach|tolist|numpy|float|int|len|size|numel|argmax|argmin|str")
_PASSES = 4  # A graph is followed through a chain of at least this many assignments.
_NO_GRAPH_ATTRIBUTES = {"data", "shape", "ndim", "dtype", "device", "grad"}


class AutogradUses:
    """The graphs in one part of a cell: the cell itself, or a definition from an earlier one."""

    def __init__(self, cell: CellSource, part: CellSource) -> None:
        self._part = part
        self.model_callers: set[str] = set()  # The functions that call a model, whatever they return.
        self._makers = {variable.name for variable in cell.inherited("Module")}  # These make graphs.
        self._carriers = {v.name for v in cell.inherited("Tensor") if v.facts.get("requires_grad")}
        self._assignments = list(part.assignments())
        modules = {c.name for c in cell.all_nodes(ast.ClassDef) if "forward" in map(_own_name, c.body)}
        for source in cell.parts:
            for target, value in source.assignments():
                made = source.dotted(value) if isinstance(value, ast.Call) else ""
                if re.match(_MODULE_CLASS, made) or made.partition(".")[0] in modules:
                    self._makers.add(last_name(target))
                elif source is part and made and "requires_grad=True" in part.text(value):
                    self._carriers |= _names(target)
        self._makers |= {
            name for name, value in cell.passed() if isinstance(value, ast.Name) and value.id in self._makers
        }
        for function in cell.all_nodes(ast.FunctionDef):
            inner = list(ast.walk(function))
            returned = [node.value for node in inner if isinstance(node, ast.Return) and node.value]
            if any(isinstance(node, ast.Call) and self.made_by(node) for node in inner):
                self.model_callers.add(function.name)
                switched_off = any(last_name(node) in ("no_grad", "inference_mode") for node in inner)
                if returned and not switched_off and not any(_is_plain(value) for value in returned):
                    self._makers.add(function.name)
        for _ in range(_PASSES):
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
        """Whether the total or container seems to be differentiated later, and so needs its graph."""
        needed = {name for call in self._part.calls("backward|grad") for name in _names(call)}
        needed |= {
            name for node in self._part.nodes(ast.Return) if _returns_loss(node) for name in _names(node)
        }
        for _ in range(_PASSES):
            needed |= {
                n for target, value in self._assignments if _names(target) & needed for n in _names(value)
            }
        return bool(_names(holder) & needed)


def _own_name(statement: ast.stmt) -> str:
    return getattr(statement, "name", "")


def _is_plain(returned: ast.expr) -> bool:
    """Whether a function's result is surely no tensor with a graph."""
    return _ends_graph(returned) or isinstance(returned, (ast.Tuple, ast.Dict, ast.List, ast.Constant))


def _returns_loss(node: ast.Return) -> bool:
    """Whether this returns a variable named `loss`, which the caller may differentiate."""
    return node.value is not None and last_name(node.value) == "loss"


def _ends_graph(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        # The method `x.float()` keeps the graph, whereas `float(x)` ends it.
        is_cast = last_name(node) == "float" and not node.args
        return bool(_ENDS_GRAPH.fullmatch(last_name(node))) and not is_cast
    return isinstance(node, ast.Attribute) and node.attr in _NO_GRAPH_ATTRIBUTES


def _names(node: ast.AST) -> set[str]:
    """Collect the names in a node. Each attribute of `self` counts as a name of its own."""
    if isinstance(node, ast.Attribute) and last_name(node.value) == "self":
        return {f"self.{node.attr}"}
    if isinstance(node, ast.Name):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _names(child)}
