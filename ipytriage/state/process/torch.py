"""torch's settings."""

import sys
import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

from ...compat import torch_settings
from ..cuda import saved
from .setting import Setting, Switches, Values, attribute, switches

_GROUP_WORDS = frozenset(
    {"init_process_group", "destroy_process_group", "get_rank", "get_world_size", "barrier", "all_reduce"}
    | {"all_gather", "reduce_scatter", "DistributedDataParallel", "DistributedSampler", "DDP", "FSDP"}
)
_SMALLEST_FLOAT = sys.float_info.min * sys.float_info.epsilon
_ENTERED: list[Any] = []


def _torch() -> Switches:
    torch = sys.modules["torch"]
    printing = torch_settings.print_options()
    pairs = {
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "default device": (torch_settings.default_device, torch.set_default_device),
        "inference mode": (torch.is_inference_mode_enabled, _enter_inference_mode),
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "sparse checks": torch_settings.sparse_checks_switch(),
        "sharing": (torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
        "mkldnn": attribute(torch.backends.mkldnn, "enabled"),
        "quantized engine": attribute(torch.backends.quantized, "engine"),
        # Hooks are stored by these numbers, so no number may be given out twice.
        "hook number": attribute(torch.utils.hooks.RemovableHandle, "next_id"),
        **{
            f"cudnn {name}": attribute(torch.backends.cudnn, name)
            for name in ("enabled", "benchmark", "deterministic")
        },
        **{
            f"print {name}": attribute(printing, name)
            for name in ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")
        },
    }
    backend = torch.backends.cuda
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        if hasattr(backend, f"enable_{name}_sdp"):
            pairs[f"{name} attention"] = (
                getattr(backend, f"{name}_sdp_enabled"),
                getattr(backend, f"enable_{name}_sdp"),
            )
    return pairs | {"float32 precision": (_precisions, _set_precisions)}


def _precision_switches() -> Switches:
    """The precision switches, in the order in which they must be set. Each may overwrite those after it."""
    torch = sys.modules["torch"]
    pairs = {
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "cublas": attribute(torch.backends.cuda.matmul, "allow_tf32"),
        "cudnn": attribute(torch.backends.cudnn, "allow_tf32"),
    }
    return pairs | torch_settings.precision_switches()


def _precisions() -> tuple[tuple[str, Any], ...]:
    """Read all the precision switches as one value, since the older ones and the newer ones set each other."""
    return tuple((name, getter()) for name, (getter, _) in _precision_switches().items() if _answers(getter))


def _set_precisions(values: tuple[tuple[str, Any], ...]) -> None:
    pairs = _precision_switches()
    for name, value in values:
        getter, setter = pairs[name]
        if not _answers(getter) or getter() != value:
            setter(value)


def _enter_inference_mode(enabled: bool) -> None:
    """Enter the mode, which has no setter. Notebooks likewise call `__enter__`, and keep the context manager."""
    _ENTERED.append(sys.modules["torch"].inference_mode(enabled))
    _ENTERED[-1].__enter__()


def _answers(getter: Any) -> bool:
    """Whether a getter works.

    Older versions of torch lack some, and newer ones refuse the older precision getters once the newer setters have
    been used.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            getter()
    except (AttributeError, RuntimeError):
        return False
    return True


def _read_cuda_device(_: Collection[str]) -> Values:
    cuda = sys.modules["torch"].cuda
    source = saved()
    index = source.current_device if source else cuda.current_device() if cuda.is_initialized() else 0
    return {"current": index} if index else {}


def _write_cuda_device(_: str, index: int | None) -> None:
    cuda = sys.modules["torch"].cuda
    if (index or 0) < cuda.device_count():  # CUDA_VISIBLE_DEVICES may hide it from a child.
        cuda.set_device(index or 0)


def _read_memory_fractions(_: Collection[str]) -> Values:
    cuda = sys.modules["torch"].cuda
    if saved() or not (cuda.is_initialized() and hasattr(cuda, "get_per_process_memory_fraction")):
        return {}
    fractions = {index: cuda.get_per_process_memory_fraction(index) for index in range(cuda.device_count())}
    return {index: fraction for index, fraction in fractions.items() if fraction < 1}


def _write_memory_fraction(index: int, fraction: float | None) -> None:
    cuda = sys.modules["torch"].cuda
    if index < cuda.device_count():
        cuda.set_per_process_memory_fraction(1.0 if fraction is None else fraction, index)


def _rarer() -> Switches:
    """The rarer switches that this version of torch has."""
    torch = sys.modules["torch"]
    future, saving = torch.__future__, torch.serialization
    pairs = {
        "flush denormal": (lambda: _SMALLEST_FLOAT * 2 == 0, torch.set_flush_denormal),
        "warn always": (torch.is_warn_always_enabled, torch.set_warn_always),
        **{name: attribute(*place) for name, place in torch_settings.optional_attributes().items()},
        "fill new memory": attribute(
            getattr(torch.utils, "deterministic", None), "fill_uninitialized_memory"
        ),
    }
    backend = torch.backends.cuda
    pairs["fp16 accumulation"] = attribute(backend.matmul, "allow_fp16_accumulation")
    if hasattr(backend, "allow_fp16_bf16_reduction_math_sdp"):
        pairs["reduced attention"] = (
            backend.fp16_bf16_reduction_math_sdp_allowed,
            backend.allow_fp16_bf16_reduction_math_sdp,
        )
    for name in ("preferred_blas_library", "preferred_linalg_library"):
        if choose := getattr(backend, name, None):
            pairs[name] = partial(_name_of_choice, choose), choose
    for dtype in ("fp16", "bf16"):
        name = f"allow_{dtype}_reduced_precision_reduction"
        pairs[name] = attribute(torch.backends.cuda.matmul, name)
    for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion"):
        if hasattr(future, f"get_{name}"):
            pairs[name] = getattr(future, f"get_{name}"), getattr(future, f"set_{name}")
    for device in ("cpu", "cuda") if hasattr(torch, "get_autocast_dtype") else ():
        pairs[f"{device} autocast"] = (
            partial(torch.get_autocast_dtype, device),
            partial(torch.set_autocast_dtype, device),
        )
        pairs[f"{device} autocast is on"] = (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
    if hasattr(saving, "get_safe_globals"):
        pairs["safe globals"] = lambda: _users_safe_globals(saving), saving.add_safe_globals
    return {name: pair for name, pair in pairs.items() if _answers(pair[0])}


def _name_of_choice(choose: Any) -> str:
    return str(choose().name.lower())


def _users_safe_globals(saving: Any) -> frozenset[Any]:
    """The safe globals other than torch's own, which it adds as it imports its parts."""
    return frozenset(
        one for one in saving.get_safe_globals() if not getattr(one, "__module__", "").startswith("torch")
    )


def _config(name: str) -> Setting:
    """The options of `torch.compile`, whose modules keep them out of their attributes."""

    def read(_: Collection[str]) -> Values:
        config = sys.modules[name]
        return {key: [getattr(config, key)] for key in torch_settings.changed_options(config)}

    def write(key: str, boxed: list[Any] | None) -> None:
        config = sys.modules[name]
        setattr(config, key, boxed[0] if boxed else torch_settings.default_option(config, key))

    return Setting(name, name, read, write, cues=("config",))


def _read_group(words: Collection[str]) -> Values:
    distributed = sys.modules["torch.distributed"]
    wanted = _GROUP_WORDS.intersection(words) and distributed.is_available()
    return {"init_process_group": True} if wanted and distributed.is_initialized() else {}


def _write_group(*_: object) -> None:
    raise RuntimeError("a process group belongs to the process that made it")


TABLES = [
    switches("torch", "torch", _torch),
    Setting("CUDA device", "torch", _read_cuda_device, _write_cuda_device),
    Setting("CUDA memory fraction", "torch", _read_memory_fractions, _write_memory_fraction),
    switches("torch's rarer switches", "torch", _rarer),
    *map(_config, torch_settings.CONFIG_MODULES),
    Setting("process group", "torch.distributed", _read_group, _write_group),
]
