"""Whole notebooks, protected and isolated, against plain runs. Run with `python -m benchmarks.notebooks [FILE...]`.

A file holds cells, each under a `# %% role` line. Without any, the tests' own notebooks are run.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.kernel.test_notebooks import what_is_seen
from tests.support.cases import CASES, parse_case
from tests.support.frontend import DEATHS, Frontend, lost_names
from tests.support.kernel import Kernel

from .measure import print_ratio


class Result(NamedTuple):
    seen: list[object]  # What each cell shows, and whether it has a notice.
    lost: set[str]
    loading: float  # Seconds for `%load_ext ipytriage` and `%isolate on`.
    running: float  # Seconds from then to the last cell's end.


def run(cells: list[str], mode: str) -> Result:
    """The modes are those of `Frontend`, and in "loaded and crashed" an ordinary cell dies after each."""
    with tempfile.TemporaryDirectory(prefix="kernel") as folder:
        kernel, deaths = Kernel(folder), itertools.cycle(DEATHS.values())
        try:
            seen, lost, start = [], set(), time.perf_counter()
            front = Frontend(kernel, mode.split()[0])
            loaded = time.perf_counter()
            for source in cells:
                result = front.run(source, timeout=600)
                noticed = any(shown["metadata"]["ipytriage"]["kind"] != "gauge" for shown in result.added)
                seen.append((what_is_seen(front, source, result), noticed))
                if mode == "crashed":
                    lost |= lost_names(front.crash(next(deaths)))
                elif mode == "loaded and crashed":
                    lost |= lost_names(front.crash(isolated=False))
            return Result(seen, lost, loaded - start, time.perf_counter() - loaded)
        finally:
            kernel.close()


def main(paths: list[Path]) -> None:
    totals = dict.fromkeys(("plain", "loaded", "isolated"), 0.0)
    same = dict.fromkeys(("crashed", "loaded and crashed", "loaded", "isolated"), 0)
    loading = 0.0
    for path in paths:
        cells = [cell.source for cell in parse_case(path.read_text()).cells]
        # The first runs fill the caches on disk for those that are timed.
        runs = {mode: run(cells, mode) for mode in dict.fromkeys(("crashed", "loaded and crashed", *totals))}
        expected = runs["plain"].seen
        loading += runs["isolated"].loading
        for mode in totals:
            totals[mode] += runs[mode].running
        print_ratio(path.stem, runs["isolated"].running, runs["plain"].running)
        for mode in same:
            seen, lost, *_ = runs[mode]
            same[mode] += seen == expected
            for number, (ours, plain) in enumerate(zip(seen, expected, strict=True), 1):
                if ours != plain:
                    print(
                        f"{path.stem}, {mode}, cell {number}, with {lost or 'nothing'} lost: {ours} != {plain}"
                    )
    print(f"Of {len(paths)} notebooks, these many gave a plain run's outputs with no notice: {same}")
    print_ratio("Ordinary cells with ipytriage loaded / plain, in all", totals["loaded"], totals["plain"])
    print_ratio("Under %isolate on / plain, in all", totals["isolated"], totals["plain"], 1.15)
    print_ratio("The same, with the time to load ipytriage", totals["isolated"] + loading, totals["plain"])


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])] or [*sorted(CASES.glob("stack/*")), *sorted(CASES.glob("semantics/*"))])
