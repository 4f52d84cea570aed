"""The settings of the libraries that notebooks use most."""

import copy
import sys
from collections.abc import Collection
from typing import Any

from ...compat.comms import open_widgets
from .setting import Setting, Switches, Values, switches

_EXTENDING = ("pandas", "progress_", "register_")


def _numpy() -> Switches:
    numpy = sys.modules["numpy"]
    return {
        "printing": (numpy.get_printoptions, lambda options: numpy.set_printoptions(**options)),
        "errors": (numpy.geterr, lambda options: numpy.seterr(**options)),
    }


def _read_pandas(_: Collection[str]) -> Values:
    config = sys.modules["pandas._config.config"]
    options = {
        key: config._get_root(key)
        for key in config._registered_options
        if key not in config._deprecated_options
    }
    return {key: table[name] for key, (table, name) in options.items()}


def _write_pandas(key: str, value: object) -> None:
    table, name = sys.modules["pandas._config.config"]._get_root(key)
    if table[name] != value:
        sys.modules["pandas"].set_option(key, value)


def _read_pandas_extensions(words: Collection[str]) -> Values:
    """Registered accessors, and the methods that `tqdm.pandas()` adds."""
    pandas = sys.modules["pandas"]
    accessors = pandas.DataFrame._accessors | pandas.Series._accessors
    if accessors.isdisjoint(words) and not any(word.startswith(_EXTENDING) for word in words):
        return {}
    groups = pandas.core.groupby
    classes = (pandas.DataFrame, pandas.Series, groups.DataFrameGroupBy, groups.SeriesGroupBy, groups.GroupBy)
    return {
        (cls, name): value
        for cls in classes
        for name, value in vars(cls).items()
        if name.startswith("progress_")
        or getattr(getattr(value, "_accessor", None), "__module__", "") == "__main__"
    }


def _write_pandas_extension(key: tuple[type, str], value: object) -> None:
    setattr(*key, value)
    if hasattr(value, "_accessor"):
        key[0]._accessors.add(key[1])  # type: ignore[attr-defined]


def _read_plot_style(_: Collection[str]) -> Values:
    # Use dict's own methods, since asking rcParams for the back end would choose one.
    style = dict.items(sys.modules["matplotlib"].rcParams)
    return {
        key: copy.copy(value) if type(value) is list else value for key, value in style if key != "backend"
    }


def _read_figures(_: Collection[str]) -> Values:
    return {"open": list(sys.modules["matplotlib._pylab_helpers"].Gcf.figs.items())}


def _write_figures(_: str, managers: list[Any]) -> None:
    figures = sys.modules["matplotlib._pylab_helpers"].Gcf.figs
    figures.clear()
    figures.update(managers)


def _write_widget(model_id: str, widget: object) -> None:
    if widget is None:
        open_widgets().pop(model_id, None)
    else:
        open_widgets()[model_id] = widget


def _scikit_learn() -> Switches:
    sklearn = sys.modules["sklearn"]
    return {"config": (sklearn.get_config, lambda config: sklearn.set_config(**config))}


def _transformers() -> Switches:
    logging = sys.modules["transformers.utils.logging"]
    return {
        "progress bars": (
            logging.is_progress_bar_enabled,
            lambda shown: logging.enable_progress_bar() if shown else logging.disable_progress_bar(),
        )
    }


def _opencv() -> Switches:
    return {"threads": (sys.modules["cv2"].getNumThreads, sys.modules["cv2"].setNumThreads)}


TABLES = [
    switches("transformers", "transformers.utils.logging", _transformers),
    switches("OpenCV", "cv2", _opencv),
    Setting(
        "pandas extensions", "pandas", _read_pandas_extensions, _write_pandas_extension, holds_objects=True
    ),
    switches("numpy", "numpy", _numpy),
    switches("scikit-learn", "sklearn", _scikit_learn),
    Setting("pandas", "pandas", _read_pandas, _write_pandas),
    Setting(
        "rcParams",
        "matplotlib",
        _read_plot_style,
        lambda key, value: dict.__setitem__(sys.modules["matplotlib"].rcParams, key, value),
    ),
    Setting("figures", "matplotlib._pylab_helpers", _read_figures, _write_figures, holds_objects=True),
    # A widget that is shown lives on without a variable, and its callbacks must work in the kernel.
    Setting(
        "widgets", "ipywidgets.widgets.widget", lambda _: dict(open_widgets()), _write_widget, outward=False
    ),
]
