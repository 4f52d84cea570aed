"""Decides whether a message in a line is a program's output, a person's account of it, or a mere mention."""

import enum
import re


class Voice(enum.IntEnum):
    PROGRAM = 0  # A program printed the message.
    PERSON = 1  # A person reports it, as in "I get X after an hour."
    MENTION = 2  # It only occurs in advice, a denial, a warning, a log line or source code.


_CODE = re.compile(
    r"^(?:[-=>\s]*\d+\s+|[│|❱\s\d]+)?(?:raise\s|except\b|(?:el)?if\s.*(?:['\"(]|\sin\s)|assert\s|print\(|return\s"
    r"|#(?!\s?\d)|//|(?:self\.)?(?:logg\w+|log|warnings)\.\w+\(|[\w.]+\s=\s[frb]?['\"(]|def\s|class\s|grep\s"
    r"|(?:self\.)?assert\w+\(|with\s.*raises|TORCH_CHECK\(|catch\s|handle\s|break\s)"
)
_WARNING = re.compile(r"\b\w+Warning:|^\W*warn(?:ing)?\b", re.IGNORECASE)
# Libraries log what they tried and did without, in the words of a fatal error.
_SURVIVED = re.compile(
    r"^[IW] \S+:\d+\](?! OP_REQUIRES)|\bNCCL INFO |cuInit: .{0,30}NO_DEVICE"
    r"|^ERROR: ld\.so: object |^(?:Skipping|Failed to) import (?:of|from) "
)
_TITLE = re.compile(r"\[(?:bug|usage|question|installation)\]", re.IGNORECASE)
_ERROR_LABEL = re.compile(r"\w(?:Error|Exception):\s|what\(\):|Fatal Python error|\bERROR\b|\berror:\s")
_ADVICE = re.compile(
    r"\b(?:if|when|whenever|should|unless)\s(?:you|one|anyone|someone|users?|people|it\sever|there)\b"
    r"|\b(?:avoids?|avoiding|prevents?|preventing|in\scase|otherwise|rule[sd]?\sout|make\ssure|watch\sout"
    r"|guards?\sagainst|such\sas|for\sexample|e\.g|used\sto|no\slonger|have\syou|did\syou|do\syou)\b"
    r"|\b(?:may|might|could|can|would|will)\s(?:\w+\s)?(?:see|get|hit|cause|lead|result|run\sinto|be|trigger)\b",
    re.IGNORECASE,
)
_DENIAL = re.compile(
    r"(?:\b(?:no|not|never|without|nor|instead\sof|(?:rather|other)\sthan|different\sfrom|unlike)|n't)\s"
    r"(?:(?:an?|any|the|get|got|getting|see|saw|seen|seeing|hit|have|had|more|even)\s){0,3}\W?(?:cuda\s|gpu\s)?$",
    re.IGNORECASE,
)
_PERSONAL = re.compile(
    r"(?<![\w/.-])(?:I|[Ww]e|[Mm]y|[Oo]ur|me|got|gets|getting|gives|says|saying|sometimes|keeps?|seems?)(?![\w/.:=-])"
)
_SENTENCE_END = re.compile(r"[.!?]\s+(?=[A-Z])")
_OWN_TROUBLE = re.compile(
    r"\b(?:I|we)(?:'m|'ve|\sam|\shave|\sstill|\skeep|\salways)*\s(?:get|got|see|hit|receiv|encounter|fac)"
    r"|\bhow\s(?:to|do|can)\b",
    re.IGNORECASE,
)


def voice(line: str, start: int) -> Voice:
    """Decide who wrote the message that begins at `start`.

    Only the text before it counts, because many real messages go on to give advice themselves.
    """
    before = line[:start]
    if _CODE.match(line):
        return Voice.PERSON if _commented_error(line) else Voice.MENTION
    if _SURVIVED.search(line, 0, start + 40):
        return Voice.MENTION
    label = _ERROR_LABEL.search(line, 0, start + 30)
    if _WARNING.search(before) and not (label and not _WARNING.search(before, 0, label.start())):
        return Voice.MENTION
    lead = before[: label.start()] if label else before
    sentence = _SENTENCE_END.split(lead)[-1]
    if _DENIAL.search(sentence) or (_ADVICE.search(sentence) and not _OWN_TROUBLE.search(sentence)):
        return Voice.MENTION
    return Voice.PERSON if _PERSONAL.search(lead) or _TITLE.match(line) else Voice.PROGRAM


def _commented_error(line: str) -> bool:
    """People paste an error under the code that raised it, as a comment."""
    return re.match(r"(?:#|//)+\s?[\w.]*(?:Error|Exception):\s", line) is not None
