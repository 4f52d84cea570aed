"""What every process that may crash in a test starts under."""

import os
import resource
import signal
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
MEMORY_CAP = 8 * 2**30


def cap_resources():
    """For `preexec_fn`: no core dumps, and a cap on private writable memory."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A test run in a shell's background inherits it as ignored.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def user_environment(**overrides):
    """The environment of a user's process, with this checkout importable."""
    # ipykernel leaves descriptors 1 and 2 alone under pytest, and unbuffered streams hide lost output.
    dropped = ("PYTEST_CURRENT_TEST", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return {**kept, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in overrides.items()}}
