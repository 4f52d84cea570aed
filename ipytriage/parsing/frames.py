"""Frames from the pieces of text that the readers cut out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..common.symbols import function_name
from ..report import Frame

# Names that users often give their own folders and files, such as `datasets` and `random.py`, are left out.
_PACKAGES = (
    "torch|torchvision|torchaudio|torch_geometric|torch_xla|triton|lightning|pytorch_lightning|deepspeed|accelerate"
    "|transformers|tokenizers|safetensors|diffusers|peft|trl|huggingface_hub|bitsandbytes|flash_attn|xformers"
    "|vllm|sglang|ray|tensorflow|keras|jax|jaxlib|flax|mlx|onnxruntime|cupy|numba|llvmlite|faiss|xgboost|lightgbm"
    "|numpy|scipy|pandas|polars|pyarrow|sklearn|skimage|matplotlib|PIL|cv2|h5py|dask|joblib|mpi4py|tqdm"
    "|grpc|requests|urllib3|zmq|ipykernel|IPython|tornado|_pytest|pluggy"
    "|multiprocessing|concurrent|asyncio|ctypes|importlib|logging|unittest|json|http|urllib"
)
_MODULES = "threading|queue|selectors|subprocess|socket|ssl|runpy|contextlib|functools|pickle"
_NOT_THE_USERS = re.compile(
    r"(?:site|dist)-packages/|/lib(?:64)?/python\d|/Lib/|(?i:(?:conda\d?|python\d*|envs/[^/]+)/lib/)"
    r"|^<(?![\w -]+>/)(?!ipython-input|stdin|string|python-input|timed|command-)|\.(?:pyx|pxi|pxd)$|/bin/[\w-]+$"
    # py-spy prints paths from the entry of sys.path on, and people cut them there too.
    rf"|^(?:(?:.*/)?\.\.\./|\.\./|<[\w -]+>/|\$\w+/)?(?:(?:{_PACKAGES})/|(?:{_MODULES})\.py$)"
)
_MAX_PERIOD = 24
_MIN_ROUNDS = 4
_MAX_SOURCE = 300


def python_frame(file: str, line: str | None, function: str | None, source: str | None = None) -> Frame:
    user = not _NOT_THE_USERS.search(file.replace("\\", "/"))
    return Frame("python", function, file, _number(line, 10), source and source[:_MAX_SOURCE], user=user)


def native_frame(
    symbol: str | None,
    *,
    library: str | None = None,
    file: str | None = None,
    line: str | None = None,
    address: str | None = None,
    offset: str | None = None,
) -> Frame:
    """`address` and `offset` are in hexadecimal."""
    return Frame(
        "native",
        function_name(symbol),
        file,
        _number(line, 10),
        library=None if library in ("", "???") else library,
        address=_number(address, 16),
        offset=_number(offset, 16),
    )


def _number(digits: str | None, base: int) -> int | None:
    return int(digits, base) if digits and len(digits) <= 18 else None


def fold_recursion(frames: Sequence[Frame]) -> list[Frame]:
    """Keep one round of each cycle of frames, and count the others in its last frame."""
    places = [(frame.function, frame.file, frame.line, frame.address) for frame in frames]
    folded: list[Frame] = []
    at = 0
    while at < len(frames):
        period, rounds = _cycle_at(places, at)
        folded += frames[at : at + period]
        if rounds > 1:
            folded[-1] = replace(folded[-1], repeats=folded[-1].repeats + rounds - 1, period=period)
        at += period * rounds
    return folded


def _cycle_at(places: Sequence[object], at: int) -> tuple[int, int]:
    for period in range(1, min(_MAX_PERIOD, (len(places) - at) // _MIN_ROUNDS) + 1):
        end = at + period
        while end < len(places) and places[end] == places[end - period]:
            end += 1
        if (rounds := (end - at) // period) >= _MIN_ROUNDS:
            return period, rounds
    return 1, 1
