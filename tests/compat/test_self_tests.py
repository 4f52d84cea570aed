"""Each module of compat/ can tell whether the private parts that it uses are still there."""

import pkgutil
import sys
import types

import pytest

from ipytriage import compat
from ipytriage.compat.checks import UnsupportedVersionError, private, require

from ..support.frontend import EVERY_STACK

MODULES = sorted({module.name for module in pkgutil.iter_modules(compat.__path__)} - {"checks"})


@pytest.mark.parametrize("python", EVERY_STACK)
def test_every_self_test_passes(start_kernel, python):
    kernel = start_kernel(load=False, python=python)
    assert len(MODULES) > 10
    for name in MODULES:
        result = kernel.run(f"from ipytriage.compat.{name} import self_test\nself_test()")
        # The other interpreters have no torch.
        lacks_library = result.error == "ModuleNotFoundError" and python != sys.executable
        assert result.error is None or (lacks_library and "ipytriage" not in result.reply["evalue"]), (
            result.traceback
        )


@pytest.mark.quick
def test_a_missing_part_is_named_with_the_version_and_the_next_step(monkeypatch):
    library = types.ModuleType("future")
    library.__version__, library._C = "99.1", types.SimpleNamespace(_kept=5)
    monkeypatch.setitem(sys.modules, "future", library)
    assert private("future", library, "_C._kept") == 5
    with pytest.raises(
        UnsupportedVersionError, match=r"future 99\.1: it has no `future\._C\._gone`\. Upgrade"
    ):
        require("future", library, "_C._kept", "_C._gone")
