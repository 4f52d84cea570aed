"""The functions that `torch._C` has only in a CUDA build. All of `torch.cuda` above them is torch's own."""

import ctypes
import os
import types

driver = backend = torch = None
_forked = False
_fractions = {}


def load(folder):
    """It must come before torch's own extension, which asks only once whether there is a CUDA back end."""
    global driver, backend
    libraries = os.environ["STANDIN_LIBRARIES"]
    ctypes.CDLL(f"{folder}/lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
    ctypes.CDLL(f"{folder}/lib/libtorch_cpu.so")
    driver = ctypes.CDLL(f"{libraries}/libcuda.so.1")
    backend = ctypes.CDLL(f"{libraries}/libstandin.so")
    backend.standin_message.restype = ctypes.c_char_p


def _check(code):
    if code:
        error = torch.AcceleratorError(backend.standin_message(code).decode())
        error.error_code = code
        raise error


def _note_fork():
    global _forked
    _forked = True


def _start():
    if not _start.__dict__.setdefault("watching", False):
        _start.watching = True
        os.register_at_fork(after_in_child=_note_fork)
    return driver.cuInit(0)


def _count():
    count = ctypes.c_int()
    return 0 if _start() or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _init():
    if (code := _start()) == 100:
        raise RuntimeError("No CUDA GPUs are available")
    _check(code)
    torch.cuda.default_generators = tuple(map(torch.ops.standin.default_generator, range(_count())))


def _get_device():
    torch.cuda._lazy_init()
    index = ctypes.c_int()
    _check(driver.cuCtxGetDevice(ctypes.byref(index)))
    return index.value


def _exchange_device(index):
    if index < 0:
        return -1
    before = _get_device()
    _check(driver.standinSetDevice(index))
    return before


def _memory_info(index):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with torch.cuda.device(index):
        _check(driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    return free.value, total.value


def _segments():
    room = 0
    while (count := backend.standin_blocks(rows := (ctypes.c_size_t * (5 * room))(), room)) > room:
        room = count
    segments = []
    for address, size, requested, device, active in (rows[5 * at : 5 * at + 5] for at in range(count)):
        state = "active_allocated" if active else "inactive"
        block = {"address": address, "size": size, "requested_size": requested, "state": state, "frames": []}
        segments.append(
            {
                "device": device,
                "address": address,
                "total_size": size,
                "allocated_size": size * active,
                "active_size": size * active,
                "requested_size": requested * active,
                "stream": 0,
                "segment_type": "large" if size > 2**20 else "small",
                "segment_pool_id": (0, 0),
                "is_expandable": False,
                "frames": [],
                "blocks": [block],
            }
        )
    return segments


def _statistics(index):
    """The peaks are not tracked: they are the current values."""
    segments = [segment for segment in _segments() if segment["device"] == index]
    columns = {
        "allocated_bytes": "allocated_size",
        "active_bytes": "active_size",
        "reserved_bytes": "total_size",
    }
    totals = {name: sum(segment[column] for segment in segments) for name, column in columns.items()}
    return {name: {"all": {"current": total, "peak": total}} for name, total in totals.items()}


def _properties(index):
    capacity = int(os.environ["STANDIN_CAPACITY"])
    return types.SimpleNamespace(
        name="Stand-in GPU",
        major=8,
        minor=0,
        total_memory=capacity,
        multi_processor_count=1,
        uuid=f"standin-{index}",
    )


def _new_storage(cls, *args, **options):
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **options)
    if args and not isinstance(args[0], int):
        return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    if not storage.resizable():
        raise RuntimeError("Trying to resize storage that is not resizable")
    other = torch.UntypedStorage(size, device=storage.device)
    if kept := min(size, storage.nbytes()):
        other[:kept].copy_(storage[:kept])
    backend.standin_swap(ctypes.c_void_p(storage._cdata), ctypes.c_void_p(other._cdata))
    return storage


def install(module):
    global torch
    torch = module
    functions = {
        "init": _init,
        "getDeviceCount": _count,
        "getDevice": _get_device,
        "setDevice": _exchange_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "isInBadFork": lambda: _forked,
        "synchronize": lambda: _check(driver.cuCtxSynchronize()),
        "emptyCache": lambda: _check(backend.standin_empty_cache()),
        "memoryStats": _statistics,
        "memorySnapshot": lambda *_: {"segments": _segments(), "device_traces": []},
        "resetPeakMemoryStats": lambda index: None,
        "getAllocatorBackend": lambda: "native",
        "setMemoryFraction": lambda fraction, index: _fractions.update({index: fraction}),
        "getMemoryFraction": lambda index: _fractions.get(index, 1.0),
        "hasPrimaryContext": _has_context,
        "getArchFlags": lambda: None,
        "getCurrentRawStream": lambda index: 0,
    }
    for name, function in functions.items():
        setattr(torch._C, f"_cuda_{name}", function)
    cuda = torch.cuda
    cuda._is_in_bad_fork = functions["isInBadFork"]
    cuda._exchange_device = cuda._maybe_exchange_device = _exchange_device
    cuda._cudart = types.SimpleNamespace(cudaMemGetInfo=_memory_info)
    cuda._get_device_properties = _properties
    cuda._device_count_nvml = _count_without_driver
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage


def _has_context(index):
    active = ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(ctypes.c_uint()), ctypes.byref(active))
    return bool(active.value)


def _count_without_driver():
    present = int(os.environ["STANDIN_DEVICES"])
    return len([index for index in torch.cuda._parse_visible_devices() if index < present])
