"""Judge from a name, such as DB_PASS or pad_token, whether the value that it is given is a secret."""

import functools
import re
from typing import Literal

MASK = "REDACTED"  # It is a valid name in Python and a plain word in a shell, so masked code still parses.

# What a value must be like to count as a secret: anything, long, more than a plain word, or random.
Demand = Literal["any", "long", "unusual", "random"]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_QUALIFIER = re.compile(
    r"(?: (?:value|val|str|string|text|hex|b|base|prod|production|dev|test|staging|old|new|read|write|v))+$"
)
_SERVICES = "hf|huggingface|hub|github|gh|gitlab|slack|telegram|wandb|openai|anthropic|aws|azure|kaggle|comet"
# The first pattern that matches the end of the name's words decides.
_DEMANDS: list[tuple[str, Demand | None]] = [
    (r"\b(?:pad|[bes]os|eo[td]|unk|sep|cls|mask|special|start|end|stop|image|placeholder) token", None),
    (r"\b(?:cache|sort|hash|primary|foreign|partition|public|idempotency|object|dict|s) key", None),
    (r"\b(?:(?:for|back)ward|[fb]wd|first|second|last|single|multi|low|high|band|n|num) pass", None),
    (r"pass(?:wo?r?d|phrase|code)|\b(?:db|ssh|pg)?pass|\b(?:db)?pwd?|secret|\bauthorization", "any"),
    (r"(?:api|access|secret|private|account|auth|licen[cs]e|signing|encryption) ?key(?: id)?", "any"),
    (rf"\b(?:{_SERVICES}|app|master|client|admin|subscription) (?:key|token|pat)", "any"),
    (r"(?:api|access|auth|refresh|bearer|session|security|private|secret|bot|sas) ?token", "any"),
    (r"token|\b(?:auth|credentials?|creds|cookies?|jwt|bearer|passwords|secrets|api keys)", "unusual"),
    (r"\b(?:file|path|dir|name|url|hash|field|column|col|env|var|type|prompt|regex|pattern|arn)", None),
    (r"\b(?:key|pat|sig|signature|session ?id|salt)|(?:password|secret|api key) .*", "random"),
]
_PLACEHOLDER = re.compile(
    rf"""{MASK}|<.*>|\[.*\]|\$\{{.*|\$\(.*|\$[A-Z_\d]+|\$\w{{,3}}|\{{[^;@#&]*\}}|%(?:\(\w+\))?[sr]|%\w+%|`.*`
    |[\W_]*|(?i:none|null|nil|true|false|x{{3,}}|your[ _-].*|.*[ _-]here)|(?:~|\.\.?)/.*|/[a-z]+/[\w./-]*""",
    re.VERBOSE,
)
# A run of letters or of digits. Those of a name such as ResNet50 are longer than those of a random string.
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


@functools.lru_cache(maxsize=4096)
def demand_of(name: str) -> Demand | None:
    """None if the name does not suggest a secret."""
    words = _QUALIFIER.sub("", " ".join(_WORD.findall(name)).lower())
    return next((demand for pattern, demand in _DEMANDS if re.search(f"(?:{pattern})$", words)), None)


def is_secret(value: str, demand: Demand) -> bool:
    if _PLACEHOLDER.fullmatch(value[:300]) or (re.fullmatch(r"\$[A-Za-z_]+", value) and demand_of(value)):
        return False
    if demand == "long":
        return (len(value) >= 8 and value.isalpha()) or is_secret(value, "unusual")
    if demand == "random":
        return looks_random(value)
    if demand == "unusual":
        is_word = re.fullmatch(r"\W*[^\W\d_]{1,11}\W*|\d{1,7}|[\\Ġ▁].*|[^=]* [^=]*", value[:300])
        return len(value) >= 6 and not is_word
    return True


def looks_random(value: str) -> bool:
    """Whether it is like a generated key, and unlike `layer1.0.conv1.weight` or `val_top5_accuracy`."""
    if re.fullmatch(r"[\da-fA-F-]{16,}", value):
        return True
    parts = (_RUN.findall(part) for part in re.findall(r"[A-Za-z\d]{10,200}", value[:1000]))
    return any(
        len("".join(runs)) < 3.2 * len(runs) or len("".join(runs)) >= 24 > 8 * len(runs) for runs in parts
    )
