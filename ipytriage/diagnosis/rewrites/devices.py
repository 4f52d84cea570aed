"""Rewrites of where a model runs."""

import ast
import re
from collections.abc import Iterator

from .cell import CellSource, Edit, argument, integer, keyword, last_name, wrap

_ACCELERATOR = re.compile(r"(?:cuda|mps)(?::\d+)?")
_RANKS = ("rank", "local_rank", "gpu", "gpu_id", "device_id")
_DDP = "DistributedDataParallel|DDP"


def on_the_cpu(cell: CellSource) -> str | None:
    """Move the work to the CPU, whose kernels check their indices and raise at the line that is wrong."""

    def edits(part: CellSource) -> Iterator[Edit]:
        for node in part.nodes(ast.Constant):
            compared = isinstance(part.parent[node], (ast.Compare, ast.JoinedStr))
            if isinstance(node.value, str) and _ACCELERATOR.fullmatch(node.value) and not compared:
                yield part.replace(node, '"cpu"')
        for text in part.nodes(ast.JoinedStr):
            if part.text(text)[2:].startswith("cuda:"):
                yield part.replace(text, '"cpu"')
        for call in part.calls("to|device"):
            if call.args and (integer(call.args[0]) is not None or last_name(call.args[0]) in _RANKS):
                yield part.replace(call.args[0], '"cpu"')
        for item in part.nodes(ast.keyword):
            if item.arg == "device" and integer(item.value) is not None:
                yield part.replace(item.value, '"cpu"')
        for call in part.calls("cuda"):
            if isinstance(call.func, ast.Attribute):
                yield Edit(part.span(call.func)[1] - len("cuda"), part.span(call)[1], "cpu()")

    devices = [device.name for device in cell.inherited("device") if device.facts.get("type") != "cpu"]
    lines = [f'{name} = type({name})("cpu")' for name in devices]
    for variable in cell.inherited("str"):
        guess = "cuda" if "device" in variable.name.lower() else ""
        if _ACCELERATOR.fullmatch(str(variable.facts.get("value", guess))):
            lines.append(f'{variable.name} = "cpu"')
    tensors = [tensor.name for tensor in cell.inherited("Tensor") if tensor.facts.get("device") != "cpu"]
    lines += [f"{name}.data = {name}.data.cpu()" for name in tensors]
    wrapped = {model.name for model in cell.inherited("DataParallel")}
    for name in (model.name for model in cell.inherited("Module")):
        lines.append(f"{name} = {name}.module.cpu()" if name in wrapped else f"{name}.cpu()")
    for optimizer in cell.inherited("Optimizer"):
        # Loading moves the optimiser's state to wherever its parameters are now.
        lines.append(f"{optimizer.name}.load_state_dict({optimizer.name}.state_dict())")
    return cell.rewrite(edits, lines)


def one_gpu(cell: CellSource) -> str | None:
    """Give DataParallel one device, so that it calls the model directly and `model.module` keeps working."""

    def edits(part: CellSource) -> Iterator[Edit]:
        for call in part.calls("DataParallel"):
            devices = argument(call, "device_ids", 1)
            listed = devices is not None and not isinstance(devices, ast.Constant)
            first = f"list({part.text(devices)})[:1]" if devices and listed else "[0]"
            if isinstance(devices, ast.List) and devices.elts:
                first = f"[{part.text(devices.elts[0])}]"
            yield part.set_argument(call, "device_ids", first, 1)

    lines = [f"{m.name}.device_ids = {m.name}.device_ids[:1]" for m in cell.inherited("DataParallel")]
    return cell.rewrite(edits, lines)


def join_uneven_inputs(cell: CellSource) -> str | None:
    """Run the loop that feeds a DistributedDataParallel model under the model's `join()`."""
    models = {model.name for model in cell.inherited("DistributedDataParallel")}
    models |= {name for part in cell.parts for name in part.assigned_from(_DDP)}

    def edits(part: CellSource) -> list[Edit]:
        for call in part.nodes(ast.Call):
            loop = next((up for up in part.ancestors(call) if isinstance(up, (ast.For, ast.While))), None)
            if last_name(call) in models and loop and not part.is_under(call, "join", "Join"):
                return wrap(part, loop, loop, f"with {part.text(call.func)}.join():")
        return []

    return cell.rewrite(edits)


def find_unused_parameters(cell: CellSource) -> str | None:
    return cell.rewrite(
        lambda part: [part.set_argument(c, "find_unused_parameters", "True") for c in part.calls(_DDP)]
    )


def random_on_device(cell: CellSource) -> str | None:
    """Make `torch.randn(n).cuda()` draw on the GPU in the first place."""

    def edits(part: CellSource) -> Iterator[Edit]:
        for draw in part.calls("randn|rand|randint|randperm"):
            move = part.parent.get(part.parent[draw])
            on_cpu = part.dotted(draw).startswith("torch.") and not keyword(draw, "device")
            if not (on_cpu and isinstance(move, ast.Call)):
                continue
            if last_name(move) == "cuda" and not move.args:
                yield part.set_argument(draw, "device", '"cuda"')
            elif last_name(move) == "to" and move.args and "device" in part.text(move.args[0]):
                yield part.set_argument(draw, "device", part.text(move.args[0]))

    return cell.rewrite(edits)
