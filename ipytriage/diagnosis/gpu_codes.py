"""Adds the usual message to a GPU error that a library has printed only by its number or its name.

HIP numbers its errors as CUDA does, and has names of its own for a few.
"""

import re

# Each row has the error's number, its names after `cudaError` or `hipError`, and its message.
_ERRORS = (
    (2, "MemoryAllocation OutOfMemory", "out of memory"),
    (3, "InitializationError", "initialization error"),
    (9, "InvalidConfiguration", "invalid configuration argument"),
    (35, "InsufficientDriver", "CUDA driver version is insufficient"),
    (46, "DevicesUnavailable", "CUDA-capable device(s) is/are busy or unavailable"),
    (98, "InvalidDeviceFunction", "invalid device function"),
    (101, "InvalidDevice", "invalid device ordinal"),
    (200, "InvalidKernelImage InvalidImage", "device kernel image is invalid"),
    (
        209,
        "NoKernelImageForDevice NoBinaryForGpu",
        "no kernel image is available for execution on the device",
    ),
    (214, "ECCUncorrectable ECCNotCorrectable", "uncorrectable ECC error"),
    (220, "NvlinkUncorrectable", "uncorrectable NVLink error"),
    (222, "UnsupportedPtxVersion", "the provided PTX was compiled with an unsupported toolchain"),
    (700, "IllegalAddress", "an illegal memory access was encountered"),
    (701, "LaunchOutOfResources", "too many resources requested for launch"),
    (702, "LaunchTimeout LaunchTimeOut", "the launch timed out and was terminated"),
    (710, "Assert", "device-side assert triggered"),
    (714, "HardwareStackError", "hardware stack error"),
    (715, "IllegalInstruction", "an illegal instruction was encountered"),
    (716, "MisalignedAddress", "misaligned address"),
    (717, "InvalidAddressSpace", "operation not supported on global/shared address space"),
    (718, "InvalidPc", "invalid program counter"),
    (719, "LaunchFailure", "unspecified launch failure"),
    (802, "SystemNotReady", "system not yet initialized"),
    (803, "SystemDriverMismatch", "unsupported display driver / cuda driver combination"),
    (804, "CompatNotSupportedOnDevice", "forward compatibility was attempted"),
    (900, "StreamCaptureUnsupported", "operation not permitted when stream is capturing"),
)
_WORDS = {key: words for number, names, words in _ERRORS for key in (str(number), *names.split())}
_CODE = re.compile(
    r"\b(cuda|hip)Error([A-Z]\w+)"
    r"|(?i:\b(cuda|hip)(?:\]|(?: runtime| driver)? (?:error|failure)):?(?: code)?[ :=(]{1,3})(\d{1,3})(?![\w.])"
)


def spelled_out(line: str) -> str:
    """Append the error's usual message to a line that has only its number or its name."""
    code = _CODE.search(line) if "cuda" in line.lower() or "hip" in line.lower() else None
    if not code:
        return line
    runtime, key = filter(None, code.groups())
    words = _WORDS.get(key)
    usual = f"{runtime.upper()} error: {words}"
    return f"{line} [{usual}]" if words and usual not in line else line
