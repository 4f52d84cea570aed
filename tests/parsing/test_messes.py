"""Every kind of mess gives the clean text's result."""

from itertools import chain, zip_longest

import pytest

from ipytriage import explain
from ipytriage.parsing import read

from .messes import FILLED, LOSSLESS, LOSSY, prefixed
from .pastes import SAMPLES, findings, places

# A JSON file is attached, not pasted through a terminal or a mail program.
PASTED = {name: text for name, text in SAMPLES.items() if name != "colab_log"}


@pytest.mark.parametrize("mess", [*LOSSLESS, *LOSSY])
def test_a_mess_changes_nothing(mess):
    for name, text in (SAMPLES if mess in ("CRLF", "UTF-16", "BOM") else PASTED).items():
        clean, messy = read(text), read({**LOSSLESS, **LOSSY}[mess](text))
        assert findings(messy) == findings(clean), name
        if mess in LOSSLESS:
            assert messy.output == clean.output, name


@pytest.mark.parametrize("mess", FILLED)
def test_refilled_text_keeps_its_frames_and_cause(mess):
    """Where a long message ended can no longer be told, so the messages are not compared."""

    def gist(report):
        return (
            report.outcome,
            report.signal,
            list(map(places, report.threads)),
            [d.family for d in report.diagnoses[:1]],
        )

    for name, text in PASTED.items():
        assert gist(explain(FILLED[mess](text))) == gist(explain(text)), name


def test_interleaved_ranks_are_untangled():
    ranks = (prefixed(f"[rank{rank}]: ")(SAMPLES["faulthandler"]).splitlines() for rank in (0, 1))
    report = read("\n".join(chain.from_iterable(zip_longest(*ranks))))
    for rank in (0, 1):
        assert sorted(places(t) for t in report.threads if t.rank == rank) == sorted(
            map(places, read(SAMPLES["faulthandler"]).threads)
        )
