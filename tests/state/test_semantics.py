"""Each case gives the same outputs isolated as in place, and only fresh gives the notice that it expects."""

import pytest

from ..support.cases import SEMANTICS, load_case
from .comparison import NEED_NEW_KERNELS, Kernels


@pytest.fixture(scope="module")
def kernels(start_lasting_kernel):
    return Kernels(start_lasting_kernel)


@pytest.mark.parametrize("name", SEMANTICS)
def test_case(kernels, start_kernel, name):
    chosen = Kernels(start_kernel) if name in NEED_NEW_KERNELS else kernels
    chosen.compare(name, load_case("semantics", name), ("auto", "fresh"))
