import shutil
import tempfile

import pytest

from .support.kernel import Kernel


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.hasplugin("timeout"):  # tests/gpu runs without pytest-timeout.
        parser.addini("timeout", "Seconds for each test, where pytest-timeout is installed.")


def pytest_configure(config):
    # xdist would start with the files that have the most tests, and leave the slow browser tests for the end.
    config.option.loadscopereorder = False


def _kernel_starter():
    """Starts real kernels, with ipytriage loaded unless `load=False`, and ends them with the test."""
    started = []

    def start(load=True, **options):
        # The kernel's sockets live in this folder, and pytest's own paths are too long for a socket.
        started.append(Kernel(tempfile.mkdtemp(prefix="kernel"), **options))
        if load:
            started[-1].ok("%load_ext ipytriage")
        return started[-1]

    yield start
    for kernel in started:
        kernel.close()
        shutil.rmtree(kernel.folder)


start_kernel = pytest.fixture(_kernel_starter, name="start_kernel")
start_lasting_kernel = pytest.fixture(_kernel_starter, name="start_lasting_kernel", scope="module")


@pytest.fixture
def kernel(start_kernel):
    return start_kernel()


@pytest.fixture(scope="module")
def _module_kernel(start_lasting_kernel):
    return start_lasting_kernel()


@pytest.fixture
def shared_kernel(_module_kernel):
    """One kernel for a whole file of tests, with no variables left from the last."""
    _module_kernel.ok("%isolate off", silent=True)
    return _module_kernel.clear()


@pytest.fixture(params=["fresh", "fork"])
def backend(request):
    return request.param
