import pytest

from .comparison import clear


@pytest.fixture(scope="module")
def _state_kernel(start_lasting_kernel):
    return start_lasting_kernel()


@pytest.fixture
def shared_kernel(_state_kernel):
    """One kernel for a whole file, cleared in a way that stays quick once it has imported torch."""
    return clear(_state_kernel)
