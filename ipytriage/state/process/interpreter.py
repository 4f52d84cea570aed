"""The settings of the interpreter, the standard library and the operating system."""

import gc
import locale
import os
import re
import signal
import sys
import time
import types
import warnings
from collections.abc import Collection
from typing import Any

from ...common.logs import suppress
from ...common.processes.procfs import number_after, read_text
from ..handlers.named import is_importable
from ..origins import is_users, is_users_home, module_vars, resolve
from .setting import Setting, Switches, Values, attribute, switches


def _write_environment(name: str, value: str | None) -> None:
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    if name == "TZ" and hasattr(time, "tzset"):
        time.tzset()


def _read_places(_: Collection[str]) -> Values:
    places: Values = {
        "sys.path": [os.fspath(entry) for entry in sys.path if isinstance(entry, (str, os.PathLike))]
    }
    with suppress(OSError):  # The working directory has been removed.
        places["directory"] = os.getcwd()
    return places


def _write_place(key: str, value: Any) -> None:
    if key == "sys.path":
        sys.path[:] = value
    elif value is not None:
        os.chdir(value)


def _switches() -> Switches:
    pairs = {
        "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
        "sys.argv": (sys.argv.copy, lambda value: setattr(sys, "argv", value)),
        "sys.dont_write_bytecode": attribute(sys, "dont_write_bytecode"),
        "locale": (
            lambda: locale.setlocale(locale.LC_ALL),
            lambda value: locale.setlocale(locale.LC_ALL, value),
        ),
        "switch interval": (sys.getswitchinterval, sys.setswitchinterval),
        "gc threshold": (gc.get_threshold, lambda value: gc.set_threshold(*value)),
    }
    if hasattr(sys, "get_int_max_str_digits"):
        pairs["digits"] = sys.get_int_max_str_digits, sys.set_int_max_str_digits
    return pairs


def _read_filters(_: Collection[str]) -> Values:
    """Read the warnings filters. A library's category goes by name, so that its filter causes no import."""

    def category(cls: Any) -> Any:
        return (
            cls
            if cls.__module__ == "__main__" or "<" in cls.__qualname__
            else (cls.__module__, cls.__qualname__)
        )

    def pattern(compiled: Any) -> Any:
        return (compiled.pattern, compiled.flags) if isinstance(compiled, re.Pattern) else compiled

    filters: Any = warnings.filters
    return {
        "filters": [(a, pattern(text), category(c), pattern(module), n) for a, text, c, module, n in filters]
    }


def _write_filters(_: str, filters: list[Any]) -> None:
    def pattern(plain: Any) -> Any:
        return re.compile(*plain) if isinstance(plain, tuple) else plain

    rebuilt = [
        (action, pattern(text), resolve(*cls) if isinstance(cls, tuple) else cls, pattern(module), line)
        for action, text, cls, module, line in filters
        if not isinstance(cls, tuple) or cls[0] in sys.modules
    ]
    warnings.resetwarnings()
    warnings.filters.extend(rebuilt)  # type: ignore[attr-defined]


def _loggers() -> dict[str, Any]:
    logging = sys.modules["logging"]
    found = logging.root.manager.loggerDict.copy()
    return {"": logging.root} | {
        name: logger for name, logger in found.items() if hasattr(logger, "handlers")
    }


def _read_levels(_: Collection[str]) -> Values:
    levels = {name: (logger.level, logger.propagate, logger.disabled) for name, logger in _loggers().items()}
    changed: Values = {name: level for name, level in levels.items() if level != (0, True, False) or not name}
    return changed | {None: sys.modules["logging"].root.manager.disable}


def _write_level(name: str | None, value: Any) -> None:
    logging = sys.modules["logging"]
    if name is None:
        logging.disable(value)
        return
    logger = logging.getLogger(name)
    level, logger.propagate, logger.disabled = value or (0, True, False)
    if logger.level != level:
        logger.setLevel(level)


def _read_handlers(words: Collection[str]) -> Values:
    """Read loggers' handlers and filters.

    A library sets up its own loggers in each process, so those count only if the user has changed them.
    """

    def is_wanted(name: str, parts: list[Any]) -> bool:
        package = sys.modules.get(name.partition(".")[0])
        if name == "IPKernelApp" or not parts:
            return False
        if package is None or name.startswith("__main__") or name in words or is_users(package):
            return name != "TerminalIPythonApp"
        return any(type(part).__module__ == "__main__" or hasattr(part, "baseFilename") for part in parts)

    lists = (
        ((name, field), getattr(logger, field))
        for name, logger in _loggers().items()
        for field in ("handlers", "filters")
    )
    return {key: list(parts) for key, parts in lists if is_wanted(key[0], parts)}


def _write_handlers(key: tuple[str, str], parts: list[Any] | None) -> None:
    setattr(sys.modules["logging"].getLogger(key[0]), key[1], list(parts or ()))


def _read_modules(words: Collection[str]) -> Values:
    """Read the entries that the cell names. An importable module is recorded only as being present."""
    loaded = sys.modules.copy() if "modules" in words else {}
    return {
        name: "found" if module_vars(module).get("__name__") == name and is_importable(module) else module
        for name, module in loaded.items()
        if name.partition(".")[0] in words
    }


def _write_module(name: str, module: Any) -> None:
    if module is None:
        sys.modules.pop(name, None)
    elif not isinstance(module, str):
        sys.modules[name] = module


def _decimal() -> Switches:
    context = sys.modules["decimal"].getcontext()
    return {name: attribute(context, name) for name in ("prec", "rounding", "Emin", "Emax")}


def _start_method() -> Switches:
    module = sys.modules["multiprocessing"]
    getter, setter = (
        lambda: module.get_start_method(allow_none=True),
        lambda name: module.set_start_method(name, True),
    )
    return {"start method": (getter, setter)}


def _csv() -> Switches:
    return {"field size": (sys.modules["csv"].field_size_limit,) * 2}


def _read_dialects(_: Collection[str]) -> Values:
    csv = sys.modules["csv"]
    dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    return {
        name: {key: getattr(one, key) for key in dir(one) if key[0] != "_"} for name, one in dialects.items()
    }


def _write_dialect(name: str, fields: Values | None) -> None:
    csv = sys.modules["csv"]
    csv.register_dialect(name, **fields) if fields else csv.unregister_dialect(name)


def _socket_timeout() -> Switches:
    return {"timeout": (sys.modules["socket"].getdefaulttimeout, sys.modules["socket"].setdefaulttimeout)}


def _read_signal_handlers(_: Collection[str]) -> Values:
    """Read the user's own handlers, for the signals that the child does not need for itself."""
    numbers = signal.valid_signals() - {signal.SIGINT, signal.SIGCHLD, signal.SIGURG}
    handlers = {int(number): signal.getsignal(number) for number in numbers}
    return {number: handler for number, handler in handlers.items() if _is_users(handler)}


def _is_users(handler: object) -> bool:
    return isinstance(handler, (types.FunctionType, types.MethodType)) and is_users_home(handler.__module__)


def _write_signal_handler(number: int, handler: Any) -> None:
    signal.signal(number, handler or signal.SIG_DFL)


def _read_limits(_: Collection[str]) -> Values:
    resource = sys.modules["resource"]
    return {"open files": resource.getrlimit(resource.RLIMIT_NOFILE)[0]}


def _write_limit(_: str, wanted: int) -> None:
    """Raise the limit, but never lower it, since a low limit could leave the kernel unable to work."""
    resource = sys.modules["resource"]
    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, wanted), most))


def _read_umask(_: Collection[str]) -> Values:
    """Read the umask from /proc, since `os.umask` reads it only by changing it, which other threads would see."""
    mask = number_after("Umask", read_text("/proc/self/status"), 8)
    return {} if mask is None else {"umask": mask}


TABLES = [
    Setting("environment", "os", lambda _: dict(os.environ), _write_environment, early=True, outward=False),
    Setting("places", "os", _read_places, _write_place, early=True, outward=False),
    switches("interpreter", "sys", _switches),
    Setting("warnings", "warnings", _read_filters, _write_filters),
    Setting("log levels", "logging", _read_levels, _write_level),
    Setting("log handlers", "logging", _read_handlers, _write_handlers, holds_objects=True),
    Setting("sys.modules", "sys", _read_modules, _write_module, outward=False),
    switches("decimal", "decimal", _decimal),
    switches("multiprocessing", "multiprocessing", _start_method),
    switches("csv", "csv", _csv),
    Setting("csv dialects", "csv", _read_dialects, _write_dialect, cues=("register_d", "unregister_d")),
    switches("socket", "socket", _socket_timeout),
    Setting(
        "signal handlers",
        "signal",
        _read_signal_handlers,
        _write_signal_handler,
        holds_objects=True,
        cues=("signal",),
    ),
    Setting("limits", "resource", _read_limits, _write_limit),
    Setting("umask", "os", _read_umask, lambda _, mask: os.umask(mask), cues=("umask",)),
]
