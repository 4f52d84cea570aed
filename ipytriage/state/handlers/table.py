"""Chooses the handler for a class. Libraries' classes are listed by name, so that none has to be imported."""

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
from typing import Any

from ...common.logs import log_exception
from ...compat.cpython_objects import LRU_CACHE
from ..cuda import saved
from ..origins import Origins
from . import (
    containers,
    functions,
    ipywidgets,
    numpy,
    pandas,
    stdlib,
    stdlib_concurrency,
    stdlib_ctypes,
    stdlib_io,
    stdlib_multiprocessing,
    stdlib_sqlite3,
    torch_tensors,
    torch_training,
)
from .base import ChoosingHandler, Division, Handler, WalkContext
from .classes import Class
from .instances import Attributes, Bare, ExceptionObject, Instance, attributes_of, layout_of, native_base
from .named import Attribute, Module, NativeFunction, OrSingleton, Sentinel
from .opaque import Disposable, GeneratorObject, LeftBehind, Opaque, Placeholder
from .pillow import Drawing, Pixels
from .reduced import Constant, ContainerIterator, OwnPickling, Reduced, Restorable, reduce
from .stdlib_mmap import PrivateMmap
from .torch_storages import Storage

# These handlers serve native bases, whose subclasses add attributes on top.
BASES: dict[type, Handler] = {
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
    weakref.ref: stdlib.WeakReference(),
    stdlib.TWISTER: stdlib.PythonRandom(),
    **{base: stdlib_io.MemoryFile(base) for base in (io.BytesIO, io.StringIO)},
}
EXACT: dict[type, Handler] = {
    **{base: BASES[base] for base in (set, collections.deque, bytearray)},
    list: containers.PlainList(),
    dict: containers.PlainDict(),
    tuple: containers.Tuple(),
    object: Sentinel(),
    types.FunctionType: functions.Function(),
    types.CodeType: functions.CodeObject(),
    types.CellType: functions.ClosureCell(),
    types.MethodType: functions.Method(),
    LRU_CACHE: functions.Cached(),
    Placeholder: LeftBehind(),
    contextvars.ContextVar: stdlib.ContextVariable(),
    re.Match: stdlib.Match(),
    struct.Struct: stdlib.Struct(),
    memoryview: stdlib.MemoryView(),
    _thread.LockType: stdlib_concurrency.Lock(reentrant=False),
    _thread.RLock: stdlib_concurrency.Lock(reentrant=True),
    weakref.finalize: stdlib.Finalizer(),
    **dict.fromkeys(weakref.ProxyTypes, stdlib.WeakProxy()),
    **dict.fromkeys((types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType), GeneratorObject()),
    **dict.fromkeys((types.FrameType, types.TracebackType), Disposable()),
    **dict.fromkeys(
        (types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType), Attribute()
    ),
    **dict.fromkeys((types.GetSetDescriptorType, types.MemberDescriptorType), Attribute()),
    **dict.fromkeys(
        (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO),
        stdlib_io.File(),
    ),
}
# These handlers go by the top-level package and the name of the class or of one of its bases.
NAMED: dict[str, Handler] = {
    **dict.fromkeys(("builtins.dict_keys", "builtins.dict_values", "builtins.dict_items"), containers.View()),
    "builtins.mappingproxy": containers.View(),
    "builtins.builtin_function_or_method": NativeFunction(),
    "builtins.module": Module(),
    "builtins.type": Class(),
    "types.SimpleNamespace": Attributes(),
    "_thread._local": Attributes(),
    "mmap.mmap": PrivateMmap(),
    "logging.Logger": stdlib.Logger(),
    "sqlite3.Connection": stdlib_sqlite3.Database(),
    "sqlite3.Cursor": stdlib_sqlite3.SqliteCursor(),
    "_csv.reader": stdlib.Csv(),
    "_csv.writer": stdlib.Csv(),
    # These classes' own pickling leaves out the pooled connections.
    **dict.fromkeys(("requests.Response", "requests.HTTPAdapter"), OwnPickling()),
    "ctypes.CDLL": stdlib_ctypes.CtypesLibrary(),
    "_ctypes.CFuncPtr": stdlib_ctypes.ForeignFunction(),
    "_ctypes._CData": stdlib_ctypes.Data(),
    "_queue.SimpleQueue": stdlib_concurrency.SimpleQueue(),
    "threading.Thread": stdlib_concurrency.IdleThread(),
    "subprocess.Popen": stdlib_concurrency.Process(),
    "multiprocessing.BaseProcess": stdlib_concurrency.Process(),
    "multiprocessing.Finalize": Disposable(),
    "multiprocessing.Pool": stdlib_concurrency.Pool(),
    "multiprocessing._ConnectionBase": Opaque("a multiprocessing pipe", stdlib_multiprocessing.CONNECT),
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
    "concurrent.ThreadPoolExecutor": stdlib_concurrency.Executor(),
    "concurrent.ProcessPoolExecutor": stdlib_concurrency.Executor(),
    "_socket.socket": Opaque("an open socket", stdlib_multiprocessing.CONNECT),
    "asyncio.AbstractEventLoop": Disposable(),
    "_asyncio.Future": stdlib_concurrency.Future(),
    "comm.BaseComm": ipywidgets.Comm(),
    "ipykernel.Comm": ipywidgets.Comm(),
    "numpy.ndarray": numpy.Array(),
    "numpy.BitGenerator": numpy.BitGenerator(),
    "numpy.Generator": numpy.NumpyRandom(),
    "numpy.RandomState": numpy.NumpyRandom(),
    "numpy.SeedSequence": Restorable(),
    "pandas.BlockManager": pandas.BlockManager(),
    "pandas.SingleBlockManager": pandas.BlockManager(),
    "pandas.Block": pandas.FrameBlock(),
    "pandas.BlockValuesRefs": pandas.BlockReferences(),
    "pandas.NDArrayBacked": pandas.BackedArray(),
    "torch.Tensor": torch_tensors.Tensor(),
    **dict.fromkeys(("torch.finfo", "torch.iinfo"), torch_training.DtypeInfo()),
    "torch.UntypedStorage": Storage(),
    "torch.Generator": torch_training.TorchRandom(),
    "torch.ScriptModule": torch_training.ScriptedModule(),
    "torch.Optimizer": Instance(torch_training.Optimizer()),
    "torch.DataLoader": torch_training.DataLoader(),
    "torch._MultiProcessingDataLoaderIter": torch_training.WorkerIterator(),
}
CONSTANTS = re.compile(
    r"builtins\.(range|slice)|types\.(GenericAlias|UnionType)|typing\.Union|re\.Pattern|pathlib\.PurePath"
    r"|(datetime|decimal|zoneinfo|fractions|uuid|dateutil|pytz|operator)\.\w+|collections\._tuplegetter"
    r"|numpy\.(dtype|generic|ufunc|_ArrayFunctionDispatcher)|pyarrow\.(Array|ChunkedArray|DataType|Table|Schema)"
    r"|torch\.(dtype|device|layout|Size|memory_format|qscheme|OpOverload|OpOverloadPacket)"
    r"|pandas\.(BaseOffset|_Period|Interval|PeriodDtypeBase)|_cython_\w+\.\w+"
)
# In these packages, `__getstate__` leaves out things that running in place would keep.
COPIED_AS_LAID_OUT = ("torch", "pandas", "sklearn", "transformers", "ipywidgets", "traitlets")


def handler_for(cls: type, origins: Origins) -> Handler:
    if cls in EXACT:
        return EXACT[cls]
    if issubclass(cls, enum.Enum) and origins.address(cls):
        return stdlib.Member()
    if (source := saved()) and source.is_fork and _is_other_gpu_array(cls):
        return Opaque("an array of a GPU library other than torch", "Run the cell that made it again.")
    handler = _handler_by_layout(cls)
    if isinstance(handler, (Class, Module, NativeFunction, stdlib.Logger)) or origins.is_own(cls):
        return handler
    return OrSingleton(handler)


def _is_other_gpu_array(cls: type) -> bool:
    """Whether this is an array of JAX, CuPy or the like. Pickling one reads the device, which may hang in a fork."""
    if any(base.__module__ == "torch" for base in cls.__mro__):
        return False
    return cls.__name__ == "EagerTensor" or any(
        "__cuda_array_interface__" in vars(base) for base in cls.__mro__
    )


def _handler_by_layout(cls: type) -> Handler:
    names = [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]
    if handler := next((NAMED[name] for name in names if name in NAMED), None):
        return handler
    base, package = native_base(cls), names[0].partition(".")[0]
    if package != "__main__" and any(map(CONSTANTS.fullmatch, names)):
        return Constant()
    if base in BASES:
        return Instance(BASES[base])
    if issubclass(cls, BaseException):
        return Instance(ExceptionObject())
    if base is not object:
        if package == "typing" and hasattr(cls, "__typing_prepare_subst__"):
            return stdlib.TypeVariable()
        is_iterator = package == "builtins" and cls.__name__.endswith(("iterator", "reversed"))
        return ContainerIterator() if is_iterator else Reduced()
    is_pandas = any(name.startswith("pandas.") for name in names)
    if is_pandas and layout_of(cls).dictionary and "pandas.NDFrame" not in names:
        return Attributes(("_cache",))
    pickles_itself = any(
        {"__getstate__", "__reduce__", "__reduce_ex__"} & vars(base).keys() for base in cls.__mro__[:-1]
    )
    if pickles_itself and not any(name.partition(".")[0] in COPIED_AS_LAID_OUT for name in names):
        return SelfPickling()
    return Instance(Bare())


class SelfPickling(ChoosingHandler):
    """Uses a class's own pickling only if the instance holds a native handle, which a plain copy could not carry."""

    def choose(self, obj: object, context: WalkContext) -> Handler:
        dictionary, *slots = attributes_of(obj)
        if any(_is_handle(value, context) for value in (*(dictionary or {}).values(), *slots)):
            return OwnPickling()
        return Instance(Bare())

    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        holders = context.handle_holders(objects)
        if holders:
            yield OwnPickling(), list(holders.values())
        yield from super().divide([obj for obj in objects if id(obj) not in holders], context)


def _is_handle(value: object, context: WalkContext) -> bool:
    if value is None or type(value) in (bool, int, float, str, bytes):
        return False
    handler = context.handler_for(type(value))
    handler = handler.otherwise if isinstance(handler, OrSingleton) else handler
    if isinstance(handler, stdlib_ctypes.Data):
        return isinstance(handler.choose(value, context), stdlib_ctypes.Pointer)
    if type(handler) is not Reduced:
        return isinstance(handler, Opaque) and not isinstance(handler, Disposable)
    try:
        reduce(value)
    except Exception as error:
        log_exception(error)
        return True
    return False
