"""The cases of test_semantics.py and test_kinds.py, on the interpreters in IPYTRIAGE_TEST_STACKS."""

from pathlib import Path

import pytest

from ..support.cases import SEMANTICS, load_case, load_kinds
from ..support.needs import STACKS
from .comparison import NEED_NEW_KERNELS, Kernels

CASES = {name: load_case("semantics", name) for name in SEMANTICS} | load_kinds()


@pytest.fixture(scope="module", params=STACKS, ids=lambda python: Path(python).parts[-3])
def python(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(start_lasting_kernel, python):
    return Kernels(start_lasting_kernel, python)


@pytest.mark.parametrize("name", CASES)
def test_case(kernels, start_kernel, python, name):
    kernels.require(CASES[name])
    chosen = Kernels(start_kernel, python) if name in NEED_NEW_KERNELS else kernels
    # The fork back end copies no object, so the kinds of object add nothing to the semantic cases there.
    chosen.compare(name, CASES[name], ("fork", "fresh") if name in SEMANTICS else ("fresh",))
