"""Which known objects a cell has changed."""

import bisect
from collections.abc import Iterable
from itertools import accumulate, compress, count
from operator import is_not
from typing import Any

from .graph import Group
from .handlers.base import ATOMS, Parts


def changed_rows(group: Group) -> list[int]:
    """The places in the group of the objects whose contents are no longer as recorded."""
    kind, before = group.kind, group.contents
    try:
        now = kind.read(group.objects)
    except Exception:  # One of them can no longer be read. Sending it will say why.
        return [index for index, (obj, row) in enumerate(group.rows()) if _differs(group, obj, row)]
    if now.lengths != before.lengths:
        rows = zip(count(), before.rows(), now.rows())
        return [index for index, old, new in rows if not _same_row(old, new, kind.exact)]
    places: Iterable[int] = compress(count(), map(is_not, before.parts, now.parts))
    if len(before.lengths) == 1 and kind.exact:
        return [0] if any(map(is_not, before.parts, now.parts)) else []
    if not kind.exact:
        places = (place for place in places if not is_same(before.parts[place], now.parts[place]))
    if not (places := list(places)):
        return []
    ends = list(accumulate(before.lengths))
    return sorted({bisect.bisect_right(ends, place) for place in places})


def is_same(old: Any, new: Any) -> bool:
    """The same object, or equal values of the plainest types."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return _same_row(old, new, exact=False)
    if type(old) in (float, complex):
        return repr(old) == repr(new)  # NaN is itself, and 0.0 is not -0.0.
    return type(old) in ATOMS and bool(old == new)


def _same_row(old: Parts, new: Parts, exact: bool) -> bool:
    if len(old) != len(new):
        return False
    return not any(map(is_not, old, new)) or (not exact and all(map(is_same, old, new)))


def _differs(group: Group, obj: object, row: Parts) -> bool:
    try:
        return not _same_row(row, group.kind.contents(obj), group.kind.exact)
    except Exception:
        return True
