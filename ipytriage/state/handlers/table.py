"""Which kind serves for a class. Libraries' classes are listed by name, so that none has to be imported."""

import _thread
import array
import collections
import contextvars
import enum
import functools
import io
import re
import struct
import types
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..cuda import saved
from ..origins import Origins
from . import (
    concurrency,
    containers,
    files,
    functions,
    ipywidgets,
    numpy,
    pandas,
    rng,
    stdlib,
    stdlib_ctypes,
    stdlib_multiprocessing,
    stdlib_weakref,
    torch_tensors,
)
from .base import Division, Kind, Varied
from .classes import Class
from .instances import Attributes, Bare, Error, Instance, attributes_of, layout_of, native_base
from .named import Attribute, Module, NativeFunction, OrSingleton, Sentinel
from .opaque import Disposable, External, Generator, LeftBehind, Opaque, Placeholder
from .pillow import Drawing, Pixels
from .plain_containers import PlainDict, PlainList
from .reduced import Constant, Iterator, Managed, Reduced, Restorable, reduce
from .stdlib_functools import LRU_CACHE, Cached
from .stdlib_mmap import PrivateMmap
from .torch_optim import Optimizer
from .torch_storages import Storage

if TYPE_CHECKING:
    from ..graph import Graph

# Native bases whose subclasses add attributes on top.
BASES: dict[type, Kind] = {
    list: containers.List(),
    dict: containers.Dict(),
    collections.defaultdict: containers.Dict(),
    collections.OrderedDict: containers.OrderedDict(),
    set: containers.Set(),
    collections.deque: containers.Deque(),
    frozenset: containers.FrozenSet(),
    bytearray: containers.ByteArray(),
    array.array: containers.TypedArray(),
    **{base: containers.Immutable(base) for base in (tuple, str, bytes, int, float, complex)},
    property: functions.Wrapper(property, ("fget", "fset", "fdel", "__doc__")),
    **{base: functions.Wrapper(base, ("__func__",)) for base in (classmethod, staticmethod)},
    functools.partial: functions.Partial(),
    weakref.ref: stdlib_weakref.WeakReference(),
    rng.TWISTER: rng.PythonRandom(),
    **{base: files.MemoryFile(base) for base in (io.BytesIO, io.StringIO)},
}
EXACT: dict[type, Kind] = {
    **{base: BASES[base] for base in (set, collections.deque, bytearray)},
    list: PlainList(),
    dict: PlainDict(),
    tuple: containers.Tuple(),
    object: Sentinel(),
    types.FunctionType: functions.Function(),
    types.CodeType: functions.CodeObject(),
    types.CellType: functions.ClosureCell(),
    types.MethodType: functions.Method(),
    LRU_CACHE: Cached(),
    Placeholder: LeftBehind(),
    contextvars.ContextVar: stdlib.ContextVariable(),
    re.Match: stdlib.Match(),
    struct.Struct: stdlib.Struct(),
    memoryview: stdlib.MemoryView(),
    _thread.LockType: concurrency.Lock(reentrant=False),
    _thread.RLock: concurrency.Lock(reentrant=True),
    weakref.finalize: stdlib_weakref.Finalizer(),
    **dict.fromkeys(weakref.ProxyTypes, stdlib_weakref.WeakProxy()),
    **dict.fromkeys((types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType), Generator()),
    **dict.fromkeys((types.FrameType, types.TracebackType), Disposable()),
    **dict.fromkeys(
        (types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType), Attribute()
    ),
    **dict.fromkeys((types.GetSetDescriptorType, types.MemberDescriptorType), Attribute()),
    **dict.fromkeys(
        (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO), files.File()
    ),
}
# By the top-level package and the name of the class or one of its bases.
NAMED: dict[str, Kind] = {
    **dict.fromkeys(("builtins.dict_keys", "builtins.dict_values", "builtins.dict_items"), containers.View()),
    "builtins.mappingproxy": containers.View(),
    "builtins.builtin_function_or_method": NativeFunction(),
    "builtins.module": Module(),
    "builtins.type": Class(),
    "types.SimpleNamespace": Attributes(),
    "_thread._local": Attributes(),
    "mmap.mmap": PrivateMmap(),
    "logging.Logger": stdlib.Logger(),
    "sqlite3.Connection": stdlib.Database(),
    "sqlite3.Cursor": stdlib.SqliteCursor(),
    "_csv.reader": stdlib.Csv(),
    "_csv.writer": stdlib.Csv(),
    # Their own pickling leaves out the pooled connections.
    **dict.fromkeys(("requests.Response", "requests.HTTPAdapter"), Managed()),
    "ctypes.CDLL": stdlib_ctypes.CtypesLibrary(),
    "_ctypes.CFuncPtr": stdlib_ctypes.ForeignFunction(),
    "_ctypes._CData": stdlib_multiprocessing.MaybeShared(),
    "_queue.SimpleQueue": concurrency.SimpleQueue(),
    "threading.Thread": concurrency.IdleThread(),
    "subprocess.Popen": concurrency.Process(),
    "multiprocessing.BaseProcess": concurrency.Process(),
    "multiprocessing.Finalize": Disposable(),
    "multiprocessing.Pool": concurrency.Pool("a multiprocessing pool"),
    "multiprocessing._ConnectionBase": External("a multiprocessing pipe", stdlib_multiprocessing.CONNECT),
    **dict.fromkeys(
        (f"multiprocessing.{name}" for name in ("SemLock", "Queue", "SimpleQueue", "Arena")),
        stdlib_multiprocessing.SHARED,
    ),
    "multiprocessing.SynchronizedBase": stdlib_multiprocessing.Synchronized(),
    "multiprocessing.SharedMemory": stdlib_multiprocessing.NamedMemory(),
    "multiprocessing.BaseManager": stdlib_multiprocessing.Manager(),
    "multiprocessing.BaseProxy": stdlib_multiprocessing.ManagerProxy(),
    "builtins.ImagingCore": Pixels(),
    "PIL.ImageDraw": Drawing(),
    "concurrent.ThreadPoolExecutor": concurrency.Executor(),
    "concurrent.ProcessPoolExecutor": concurrency.Executor(),
    "_socket.socket": External("an open socket", stdlib_multiprocessing.CONNECT),
    "asyncio.AbstractEventLoop": Disposable(),
    "_asyncio.Future": concurrency.Future(),
    "comm.BaseComm": ipywidgets.Comm(),
    "ipykernel.Comm": ipywidgets.Comm(),
    "numpy.ndarray": numpy.Array(),
    "numpy.BitGenerator": rng.BitGenerator(),
    "numpy.Generator": rng.NumpyRandom(),
    "numpy.RandomState": rng.NumpyRandom(),
    "numpy.SeedSequence": Restorable(),
    "pandas.BlockManager": pandas.BlockManager(),
    "pandas.SingleBlockManager": pandas.BlockManager(),
    "pandas.Block": pandas.FrameBlock(),
    "pandas.BlockValuesRefs": pandas.Sharers(),
    "pandas.NDArrayBacked": pandas.BackedArray(),
    "torch.Tensor": torch_tensors.Tensor(),
    **dict.fromkeys(("torch.finfo", "torch.iinfo"), torch_tensors.DtypeInfo()),
    "torch.UntypedStorage": Storage(),
    "torch.Generator": rng.TorchRandom(),
    "torch.ScriptModule": torch_tensors.ScriptedModule(),
    "torch.Optimizer": Instance(Optimizer()),
    "torch.DataLoader": concurrency.Loader(),
    "torch._MultiProcessingDataLoaderIter": concurrency.Pool("a DataLoader's iterator with workers"),
}
CONSTANTS = re.compile(
    r"builtins\.(range|slice)|types\.(GenericAlias|UnionType)|typing\.Union|re\.Pattern|pathlib\.PurePath"
    r"|(datetime|decimal|zoneinfo|fractions|uuid|dateutil|pytz|operator)\.\w+|collections\._tuplegetter"
    r"|numpy\.(dtype|generic|ufunc|_ArrayFunctionDispatcher)|pyarrow\.(Array|ChunkedArray|DataType|Table|Schema)"
    r"|torch\.(dtype|device|layout|Size|memory_format|qscheme|OpOverload|OpOverloadPacket)"
    r"|pandas\.(BaseOffset|_Period|Interval|PeriodDtypeBase)|_cython_\w+\.\w+"
)
# Their `__getstate__` leaves out what running in place would keep.
COPIED_AS_LAID_OUT = ("torch", "pandas", "sklearn", "transformers", "ipywidgets", "traitlets")


def kind_of(cls: type, origins: Origins) -> Kind:
    if cls in EXACT:
        return EXACT[cls]
    if issubclass(cls, enum.Enum) and origins.address(cls):
        return stdlib.Member()
    if (source := saved()) and source.is_fork and _is_other_gpu_array(cls):
        return External("an array of a GPU library other than torch", "Run the cell that made it again.")
    kind = _kind_of(cls)
    has_no_singletons = isinstance(kind, (Class, Module, NativeFunction, stdlib.Logger)) or origins.is_own(
        cls
    )
    return kind if has_no_singletons else OrSingleton(kind)


def _is_other_gpu_array(cls: type) -> bool:
    """Such as JAX's, CuPy's or TensorFlow's. Pickling one reads the device, which may hang in a fork."""
    if any(base.__module__ == "torch" for base in cls.__mro__):
        return False
    return cls.__name__ == "EagerTensor" or any(
        "__cuda_array_interface__" in vars(base) for base in cls.__mro__
    )


def _kind_of(cls: type) -> Kind:
    names = [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]
    if kind := next((NAMED[name] for name in names if name in NAMED), None):
        return kind
    base, package = native_base(cls), names[0].partition(".")[0]
    if package != "__main__" and any(map(CONSTANTS.fullmatch, names)):
        return Constant()
    if base in BASES:
        return Instance(BASES[base])
    if issubclass(cls, BaseException):
        return Instance(Error())
    if base is not object:
        if package == "typing" and hasattr(cls, "__typing_prepare_subst__"):
            return stdlib.TypeVariable()
        return (
            Iterator()
            if package == "builtins" and cls.__name__.endswith(("iterator", "reversed"))
            else Reduced()
        )
    if (
        any(name.startswith("pandas.") for name in names)
        and layout_of(cls).dictionary
        and "pandas.NDFrame" not in names
    ):
        return Attributes(("_cache",))
    pickles_itself = any(
        {"__getstate__", "__reduce__", "__reduce_ex__"} & vars(base).keys() for base in cls.__mro__[:-1]
    )
    if pickles_itself and not any(name.partition(".")[0] in COPIED_AS_LAID_OUT for name in names):
        return SelfPickling()
    return Instance(Bare())


@dataclass(frozen=True)
class SelfPickling(Varied):
    """Its own way is taken only if it holds a native handle, which a plain copy could not carry."""

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        dictionary, *slots = attributes_of(obj)
        if any(_is_handle(value, graph) for value in (*(dictionary or {}).values(), *slots)):
            return Managed()
        return Instance(Bare())

    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        holders = {id(obj): obj for obj, _ in graph.handles.holders(objects)}
        if holders:
            yield Managed(), list(holders.values())
        yield from super().divide([obj for obj in objects if id(obj) not in holders], graph)


def _is_handle(value: Any, graph: "Graph") -> bool:
    if value is None or type(value) in (bool, int, float, str, bytes):
        return False
    kind = graph.kind_of(type(value))
    kind = kind.otherwise if isinstance(kind, OrSingleton) else kind
    if isinstance(kind, stdlib_ctypes.Data):
        return isinstance(kind.choose(value, graph), stdlib_ctypes.Pointer)
    if type(kind) is not Reduced:
        return isinstance(kind, Opaque) and not isinstance(kind, Disposable)
    try:
        reduce(value)
    except Exception:
        return True
    return False
