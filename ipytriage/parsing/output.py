"""Chooses the lines of a paste that could show a cause, for the catalogue to match and the report to quote."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from .findings import ParsedFindings
from .text import Line

_KEEP_ALL = 60
_MAX_LINES = 400
_MAX_LENGTH = 1500
_MAX_ALIKE = 16

_ALARMING = re.compile(
    r"error|exception|fatal|fail|assert|abort|fault|crash|kill|died|dead|signal|sig[a-z]{3,4}\b"
    r"|invalid|illegal|cannot|can't|could not|unable|not found|undefined|what\(\)|out of|\boom|time[d ]*out"
    r"|terminat|corrupt|xid|ancdata|refcount|leak"
    r"|hang|hung|stuck|freez|mismatch|incompatible|not compatible|unsupported|not supported|too many|exceed"
)
_RELEVANT = re.compile(
    r"warn|exit|memory|alloc|free\(|shm|\bram\b|fork|spawn|thread|lock|worker|loader|parallel|ddp|rank|distrib"
    r"|nccl|gloo|p2p|iommu|\bacs|cuda|cudnn|cublas|gpu|nvidia|driver|\bmps|metal|omp\b|openmp|mkl|blas|avx|sm_\d"
    r"|\.so\b|\.dylib|\.dll|version|python|torch|numpy|import |modules|backward|random|randn|seed"
    r"|docker|\bgil|container|kube|colab|wsl|pickle|queue|pool|tokenizer|label|class|embedding|index"
    r"|recurs|stack|mmap|memmap|h5|hdf|lmdb|sqlite|database|cv2|opencv|ctypes|compiled|built|ulimit|_path|preload"
)


def relevant_lines(lines: Sequence[Line], found: ParsedFindings) -> tuple[str, ...]:
    """Each distinct line once, in order. The more there are, the more a line must say to be kept."""
    numbered = [(line.number, shortened(line.text)) for line in found.unclaimed(lines)]
    first_seen: dict[str, int] = {}
    for number, text in sorted([*numbered, *found.remarks.items()], key=lambda item: item[0]):
        if any(map(str.isalnum, text)):
            first_seen.setdefault(text, number)
    texts = list(first_seen)
    if len(texts) <= _KEEP_ALL:
        return tuple(texts)

    understood = {ending.line.number for ending in found.endings}
    understood |= {raised.line.number for raised in found.exceptions}
    alike: Counter[str] = Counter()
    scores: dict[str, int] = {}
    follows_alarm = False
    for text in texts:
        lowered = text.lower()
        alarming = bool(_ALARMING.search(lowered))
        score = 2 if alarming else 1 if follows_alarm or _RELEVANT.search(lowered) else 0
        score = 3 if first_seen[text] in understood else score
        follows_alarm = alarming
        shape = re.sub(r"0x[0-9a-f]+|\d+", "", lowered)
        alike[shape] += 1
        if score and alike[shape] <= _MAX_ALIKE:
            scores[text] = score
    # Among equals, those near either end of the log come first.
    place = {text: min(index, len(scores) - index) for index, text in enumerate(scores)}
    kept = set(sorted(scores, key=lambda text: (-scores[text], place[text]))[:_MAX_LINES])
    return tuple(text for text in texts if text in kept)


def shortened(text: str) -> str:
    """A line of bounded length: its start, and then the next alarming words or else its end."""
    if len(text) <= _MAX_LENGTH:
        return text
    half = _MAX_LENGTH // 2 - 3
    alarm = _ALARMING.search(text.lower(), half, len(text) - half)
    start = max(alarm.start() - half // 3, half) if alarm else len(text) - half
    return f"{text[:half]} ... {text[start : start + half]}"
