import pytest


@pytest.fixture(scope="module")
def _kernel_of_file(start_lasting_kernel):
    return start_lasting_kernel()


@pytest.fixture
def shared_kernel(_kernel_of_file):
    """Empty the file's kernel without `%reset`, whose garbage collections take 0.5 s once torch is loaded."""
    _kernel_of_file.ok("%reset_selective -f .")
    return _kernel_of_file
