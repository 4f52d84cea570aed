"""Each kind of object, going in, changed in place and newly made, against the same cells run in place."""

import pytest

from ..support.cases import load_kinds
from .comparison import Kernels, libraries_of

KINDS = load_kinds()


@pytest.fixture(scope="module")
def kernels(start_lasting_kernel):
    return Kernels(start_lasting_kernel)


@pytest.mark.parametrize("name", KINDS)
def test_case(kernels, name):
    # The fork back end copies no object, so a large library's objects take no other path there unless they
    # involve workers.
    on_fork = not libraries_of(KINDS[name]) or "workers" in name
    kernels.compare(name, KINDS[name], ("fork", "fresh") if on_fork else ("fresh",))
