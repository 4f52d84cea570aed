"""Each case gives the same outputs isolated as in place, and only fresh gives the notice that it expects."""

import pytest

from ..support.cases import SEMANTICS, load_case
from ..support.twins import run_case, seen

# Their inputs cannot be sent to a fresh interpreter.
CANNOT_GO_IN = {"notice-generator-advanced": "ticket_source"}


@pytest.mark.parametrize("name", SEMANTICS)
def test_case(start_kernel, name):
    case = load_case("semantics", name)
    expected = [seen(result) for result in run_case(start_kernel(load=False), case)]
    for backend in ("auto", "fresh"):
        kernel = start_kernel()
        results = run_case(kernel, case, f"%%isolate --backend {backend}")
        named = [name for notice in kernel.report()["notices"] for name in notice["names"]]
        shown = "".join(result.added_text for result in results if "Note" in result.added_text)
        if backend == "fresh" and name in CANNOT_GO_IN:
            assert named == [CANNOT_GO_IN[name]]
            continue
        assert [seen(result) for result in results] == expected, backend
        notice = case.expected_notice if backend == "fresh" else None
        assert named == ([notice] if notice else []), shown
        assert bool(shown) == bool(notice), shown
        if backend == "auto":
            assert kernel.report()["notices"] == []
