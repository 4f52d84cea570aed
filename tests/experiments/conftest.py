import pytest


@pytest.fixture(scope="module")
def _module_torch_kernel(start_lasting_kernel):
    return start_lasting_kernel()


@pytest.fixture
def torch_kernel(_module_torch_kernel):
    """A second shared kernel, for cells that import torch or numba, which make every later re-run slower."""
    return _module_torch_kernel.clear()


@pytest.fixture
def kernel_for(request):
    """Choose between the two shared kernels by the code that is going to run."""

    def choose(code):
        is_heavy = "torch" in code or "numba" in code
        return request.getfixturevalue("torch_kernel" if is_heavy else "shared_kernel")

    return choose
