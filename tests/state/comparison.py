"""Runs a case of tests/cases in place and isolated, and compares all that a user would see."""

import re
import sys

import pytest

from ..support.twins import run_case, seen

# The libraries that only the main interpreter is sure to have.
OPTIONAL = re.compile(r"\b(torch|transformers|sklearn|scipy|sympy|pydantic|tqdm)\b")
# The fresh back end cannot send these cases' variables to the child.
CANNOT_GO_IN = {"notice-generator-advanced"}
# From Python 3.14 it cannot send these either, as docs/state.md says. Each has the variable that the notice names.
CANNOT_GO_IN_FROM_3_14 = {"iterator-advanced": "colours", "named-shared-memory": "v"}
# These cases raise on purpose.
RAISE = {"exception-half-way"}
NEED_NEW_KERNELS = {
    "inline-figure-and-rcparams",  # It is about a library's first import.
    "a-manager-that-has-ended",  # `%reset` deletes `__spec__`, which multiprocessing needs from Python 3.14.
}


def notices_shown(results):
    shown = (content for result in results for content in result.added)
    return [one["data"]["text/plain"] for one in shown if one["metadata"]["ipytriage"]["kind"] == "notices"]


def libraries_of(case):
    imports = re.findall(r"(?m)^(?:from|import) .*", "\n".join(cell.source for cell in case.cells))
    return sorted(set(OPTIONAL.findall(" ".join(imports))))


class Kernels:
    """One interpreter's kernels: one without ipytriage, and one for each back end. Each starts when first used."""

    def __init__(self, start, python=sys.executable):
        self._start, self._python, self._started = start, python, {}

    def get(self, backend):
        if backend not in self._started:
            self._started[backend] = self._start(load=backend is not None, python=self._python)
            # Ordinary cells run faster without standbys, and the fork kernel already tests them with one.
            if backend == "fresh":
                self._started[backend].ok("%config TriageMagics.protect = False")
        return self._started[backend]

    def clean(self, backend, name):
        """A kernel with no variables, for the case of this name."""
        return self.get(backend) if name in NEED_NEW_KERNELS else self.get(backend).clear()

    def require(self, case):
        """Skip a case that imports a library which another interpreter lacks."""
        for library in libraries_of(case) if self._python != sys.executable else ():
            if self.get(None).evaluate(f"__import__('importlib.util').util.find_spec({library!r}) is None"):
                pytest.skip(f"{library} is not installed for {self._python}")

    def compare(self, name, case, backends=("fork", "fresh")):
        """Only fresh may give a notice, and only the one that the case expects."""
        expected_notice, goes_in = case.expected_notice, name not in CANNOT_GO_IN
        if name in CANNOT_GO_IN_FROM_3_14 and self.get(None).evaluate(
            "__import__('sys').version_info >= (3, 14)"
        ):
            expected_notice, goes_in = CANNOT_GO_IN_FROM_3_14[name], False
        plain = run_case(self.clean(None, name), case)
        assert name in RAISE or [result.traceback for result in plain if result.error] == []
        for backend in backends:
            kernel = self.clean(backend, name)
            results = run_case(kernel, case, f"%%isolate --backend {backend}")
            shown = notices_shown(results)
            if backend == "fresh" and expected_notice:
                named = [variable for notice in kernel.report()["notices"] for variable in notice["names"]]
                assert (len(shown), named) == (1, [expected_notice]), shown
            else:
                assert shown == [], backend
            if goes_in or backend == "fork":
                failures = "".join(result.traceback for result in results)
                assert list(map(seen, results)) == list(map(seen, plain)), f"{backend} {failures}"
