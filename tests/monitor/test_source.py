"""What the source says about a frame."""

import linecache

import pytest

from ipytriage.monitor.agent import source

pytestmark = pytest.mark.quick


def test_an_edited_module_is_read_again(tmp_path):
    module = tmp_path / "helpers.py"
    module.write_text("total = sum(\n    old)\n")
    assert set(source.paths_at(str(module), 1)) == {"total", "sum", "old"}
    module.write_text("total = sum(\n    newer)\n")
    linecache.checkcache(str(module))  # IPython does this for every traceback.
    assert set(source.paths_at(str(module), 1)) == {"total", "sum", "newer"}
