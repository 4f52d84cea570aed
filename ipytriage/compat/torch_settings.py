"""torch's global settings that have no public getter. Every function needs torch to be imported already."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from .checks import UnsupportedVersionError, private

# These modules hold the options of `torch.compile`.
CONFIG_MODULES = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")
# Dicts at the top level of these modules, whose names start with `_global_`, hold the hooks for all objects.
_HOOK_MODULES = ("torch.nn.modules.module", "torch.optim.optimizer")
_PRECISION_PLACES = [("generic", "all")] + [
    (backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")
]


def _part(path: str) -> Any:
    return private("torch", sys.modules["torch"], path)


def hook_tables() -> list[tuple[str, str]]:
    """The module and the name of each table of global hooks."""
    return [
        (module, name)
        for module in _HOOK_MODULES
        for name, table in vars(sys.modules.get(module, object)).items()
        if name.startswith("_global_") and isinstance(table, dict)
    ]


def print_options() -> object:
    """The object whose attributes `torch.set_printoptions` sets."""
    return _part("_tensor_str.PRINT_OPTS")


def optional_attributes() -> dict[str, tuple[object, str]]:
    """The owner and the attribute of each setting that some versions of torch lack."""
    return {
        "hub folder": (_part("hub"), "_hub_dir"),
        "full backward hook": (_part("nn.modules.module"), "_global_is_full_backward_hook"),
    }


def precision_switches() -> dict[str, tuple[Any, Any]]:
    """A getter and a setter for each `fp32_precision`, the most general first. Older versions have none."""
    if not hasattr(_part("_C"), "_get_fp32_precision_getter"):
        return {}
    getter, setter = _part("_C._get_fp32_precision_getter"), _part("_C._set_fp32_precision_setter")
    return {
        " ".join(place): (partial(getter, *place), partial(setter, *place)) for place in _PRECISION_PLACES
    }


def sparse_checks_switch() -> tuple[Any, Any]:
    return _part("_C._check_sparse_tensor_invariants"), _part("_C._set_check_sparse_tensor_invariants")


def default_device() -> str | None:
    """The device that was set. `torch.get_default_device` would initialise CUDA to learn the current one."""
    holder = _part("_GLOBAL_DEVICE_CONTEXT")
    context = getattr(holder, "device_context", holder)
    return str(context.device) if hasattr(context, "device") else None


def changed_options(config: object) -> list[str]:
    """The options of one of the `CONFIG_MODULES` that do not have their defaults."""
    is_default = private("torch", config, "_is_default")
    return [key for key in private("torch", config, "_config") if not is_default(key)]


def default_option(config: object, key: str) -> object:
    return private("torch", config, "_config")[key].default


def was_cuda_initialised() -> bool:
    """Unlike `torch.cuda.is_initialized`, this stays true in a fork. It is false if torch is not imported."""
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def deferred_seeds() -> list[tuple[int, bool]]:
    """The seeds that torch will apply when it initialises CUDA, each with whether it is for all devices."""
    tracker = _part("cuda._lazy_seed_tracker")
    return [
        (inspect.getclosurevars(call[0]).nonlocals["seed"], call is tracker.manual_seed_all_cb)
        for call in filter(None, tracker.get_calls())
    ]


def drop_deferred_seeds() -> None:
    vars(_part("cuda"))["_lazy_seed_tracker"] = type(_part("cuda._lazy_seed_tracker"))()


def call_when_cuda_is_ready(function: Callable[[], None]) -> None:
    """Call a function now if CUDA is initialised, and otherwise once when it is."""
    if _part("cuda").is_initialized() or all(call is not function for call, _ in _part("cuda._queued_calls")):
        _part("cuda._lazy_call")(function)


def self_test() -> None:
    importlib.import_module("torch")
    config = importlib.import_module(CONFIG_MODULES[2])
    for owner, name in [*optional_attributes().values(), (print_options(), "precision")]:
        private("torch", owner, name)
    for getter, setter in [sparse_checks_switch(), *list(precision_switches().values())[:1]]:
        setter(getter())
    default_device()
    deferred_seeds()
    for name in ("_initialized", "_queued_calls", "_lazy_call", "_lazy_seed_tracker.manual_seed_all_cb"):
        _part(f"cuda.{name}")
    key = next(key for key in private("torch", config, "_config") if key not in changed_options(config))
    if {module for module, _ in hook_tables()} != set(_HOOK_MODULES) or default_option(
        config, key
    ) != getattr(config, key):
        raise UnsupportedVersionError.of("torch", "it keeps its global hooks or its options in another way")
