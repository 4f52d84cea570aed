"""The host's copies of the GPU's memory. The checks share one plain process, since importing torch is slow."""

import subprocess
import sys

import pytest

from ..support.limits import ROOT, user_environment
from . import copies_checks


@pytest.fixture(scope="module")
def results(gpu):
    done = subprocess.run(
        [sys.executable, copies_checks.__file__],
        env=user_environment(**gpu.environment),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    return done.stdout.splitlines(), done.stderr


@pytest.mark.parametrize("name", copies_checks.NAMES)
def test_copies(results, name):
    passed, errors = results
    assert name in passed, errors
