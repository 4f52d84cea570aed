"""Before "Re-run isolated", the kernel tells which names the cell lacks."""

import json
import urllib.parse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipytriage.blackbox.needs import missing_names

from ..support.text import dedented

pytestmark = pytest.mark.quick

STATEMENTS = ["{0} = 1", "{0} = {1}", "{0} = [{1} for _ in 'x'][0]", "print({0})", "import os as {0}"]
NAMES = st.sampled_from("abc")


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        (
            dedented("""
                import ctypes
                x = 1
                ctypes.string_at(len([x]))
                """),
            [],
        ),
        ("frame = frame.dropna()\nsteps += 1", ["frame", "steps"]),
        (
            dedented("""
                def f(a):
                    return a + later + gone
                later = 1
                f(2)
                """),
            ["gone"],
        ),
        (
            dedented("""
                class Net(Base):
                    size: int = 1
                    twice = size * 2
                """),
            ["Base"],
        ),
        ("await fetch()", ["fetch"]),
    ],
)
def test_missing_names(source, missing):
    assert missing_names(source, {"__name__": "__main__"}) == missing


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(STATEMENTS), NAMES, NAMES), max_size=5))
def test_it_foresees_the_name_errors_of_straight_code(lines):
    source = "\n".join(form.format(*names) for form, *names in lines)
    missing = missing_names(source, {})
    exec(source, dict.fromkeys(missing))
    for name in missing:
        with pytest.raises(NameError, match=f"'{name}'"):
            exec(source, dict.fromkeys(set(missing) - {name}))


def test_it_sees_through_magics_and_functions_and_knows_what_has_run(kernel):
    defines = "def train():\n    return model, batch"
    kernel.ok(defines)
    cell = dedented("""
        %%isolate
        %%time
        batch = 1
        loss = %time train() + extra
        !echo done
        """)
    question = urllib.parse.quote(json.dumps([cell, [defines, "model = 1"]]))
    answer = kernel.evaluate(
        f"__import__('ipytriage.blackbox.needs').blackbox.needs.answer({question!r}).data"
    )
    assert json.loads(answer) == {"missing": ["extra", "model"], "ran": [True, False]}
