"""Find the secrets in a text, by their shape or by what stands around them.

Each pattern starts at a boundary and bounds its gaps, so that the time grows only linearly with the text.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator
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
# This matches a run of letters or of digits. A name such as ResNet50 has longer runs than a random string.
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


@functools.lru_cache(maxsize=4096)
def demand_of(name: str) -> Demand | None:
    """What a value with this name must be like to count as a secret, or None if the name suggests none."""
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


Span = tuple[int, int]

_SHAPES = re.compile(
    r"""(?<![\w-])(?:
      (?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_(?:live|test)_|whsec_|xox[a-z]-|xapp-|pypi-|npm_|AIza|ya29\.
        |GOCSPX-|gsk_|r8_|xai-|pplx-|nvapi-|tvly-|lsv2_|dckr_pat_|dop_v1_|hvs\.|wandb_v1_|dapi(?=[\da-f]{32}))
        (?=[\w-]{0,80}?(?:[A-Za-z\d]{16}|[A-Z][a-z\d]{0,9}[A-Z]|\d{9}))[\w-]{16,}
    | (?:AKIA|ASIA)[A-Z\d]{16}\b
    | SG\.[\w-]{20,}\.[\w-]{20,}
    | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    ) | (?<!\d)\d{8,10}:AA[\w-]{30,} | (?<=/bot)\d{5,12}:[\w-]{20,}""",
    re.VERBOSE,
)
# Hexadecimal is left out, since a commit or a checksum looks just like a key.
_MIXED_LITERAL = re.compile(r"""(?<=["'])[A-Za-z\d+/]{32,200}={0,2}(?=["'])""")
_KEY_MARKER = re.compile(r"-----(BEGIN|END)[ A-Z\d]{0,20}PRIVATE KEY[ A-Z]{0,6}-----")
_KEY_LINE = re.compile(r"(?:(?<=\\n)|(?<![\w\\+/]))[A-Za-z\d+/]{2,}=*(?![\w-])")

_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80})"
_LITERAL = re.compile(
    r"""[rbfuRBFU]{0,2}(?:\\(["'])(.{0,500}?)\\\1|("{3}|'{3})([\s\S]{0,9000}?)\3"""
    r"""|(["'])((?:\\.|(?!\5)[^\\\n])*)(?:\5|$))""",
    re.MULTILINE,
)
_QUOTED = r"""[rbfu]{0,2}(?:"[^"\n]{0,300}"|'[^'\n]{0,300}')"""
_ARGUMENT = rf"""(?:{_QUOTED}|[\w.]{{1,80}}(?:[\[(]{_QUOTED}[\])])?)"""
# A comma, semicolon or ampersand ends a value only where another setting or word follows.
_BARE = re.compile(
    r"""\$?\{[^{}\n]{0,200}\}+|<[^<>\n]{0,80}>|(?:[^\s"'`\\,;&{}<]|[,;&](?![\s,;&"']|$|[\w .-]{1,40}[=:]))+"""
)
_REST_OF_LINE = re.compile(r"(?:[^\s\\]| (?![\s#]|$)){1,1000}")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|bot|api-?key|key|digest)(?: +|$)|pass:")
_EXPRESSION = re.compile(
    r"[A-Za-z_][A-Za-z_.]*[\[(].*|(?:self|args|os|cfg|config|settings|opts?|params)\..*|[a-z_]+\.[a-z_.]+\W*"
)
_PROSE = re.compile(
    r"(?i)(?:an?|the|your|this|is|was|not?|must|should|can(?:not)?|please|try|see|use[dr]?|enter|if|for|to"
    r"|invalid|incorrect|missing|required|expected|expired|empty|unknown|failed|authentication|permission"
    r"|optional|str|string|bytes|int|bool|any|yes|ok|set|unset|command|\d{1,3})\W*"
)
_IN_CALL = re.compile(r"[(,] ?$|--$")
_SENTENCE = re.compile(r"(?<=: )[A-Z][A-Za-z]+ [a-z]+\b")  # A docstring's list of arguments has these.
_KEYWORD_ARGUMENT = re.compile(
    r"(?<==)[A-Za-z_]+(?:\)|,(?: \w+=[^\n()]{0,200}\)|$))"
)  # Tracebacks quote these.

# Each of these ends where a value starts, and the name that it holds says whether that value is a secret.
_GAP = r"""(?:[ \t]+|["'],\s{0,40}(?=[rbf]?["']))"""  # This separates a command's words, also in a list.
_AFTER_NAME = [
    re.compile(pattern)
    for pattern in (
        rf"""{_NAME}(?:\\?["']\]?)?(?:[ \t]{{0,40}}:[ \t]*[A-Za-z][\w.\[\]| ]{{1,40}}(?==[ \t]*[bf]?["'(]))?"""
        r"""[ \t]{0,40}(?P<sign>[=!:]=|=>?|:(?!:))[ \t]*(?:(?:[|>]-?|\\|(?<=["']:))\n *)?"""
        r"""(?:(?:Secret\w*|quote\w*|str)?\(\s{0,80}(?=[rbf]?["']))?""",
        rf"(?<![\w-])(?P<name>--[\w-]{{1,60}}){_GAP}(?!-)",
        rf"(?:(?P<line>%env|%set_env)|\b(?:env|ENV|set|setenv|setx|config))[ \t]+{_NAME}(?:[ \t]+|=)(?![-=])",
        rf"""\b(?:get|getenv|(?:set|put)\w{{0,12}}|option|config|add_header)\(\s{{0,80}}["']{_NAME}["']"""
        r"""(?:,\s{0,80}(?:default=)?|\) or )(?=[bf]?["'])""",
        rf"""add_argument\([^()]{{0,12}}?["']{_NAME}["'][^()]{{0,200}}?default=(?=["'])""",
        rf"""\bname["']?: ["']?{_NAME}["']?,?\s{{1,40}}["']?value["']?: """,
        rf"<{_NAME}>(?=[^<\n]{{1,300}}</)",
        rf"""{_NAME}(?<=[dDnNtTyY])[ \t](?:is:? |was )?(?P<prose>)(?=["']\w|[A-Za-z_-]{{0,60}}\d)""",
    )
]
# Each of these ends where a secret starts.
_BEFORE_SECRET = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"\b(?:wandb|vault|comet|swanlab){_GAP}[\"']?login(?:{_GAP}[\"']?--(?:host[ =]\S+|[\w-]+))*{_GAP}(?!-)",
        r"\b(?:login|sshpass|mongo\w*|twine|7z)\b[^\n|;&]{0,200}?[ \"']-p" + _GAP,
        r"\b(?:mysql\w*|mariadb|sshpass|7z)\b[^\n|;&]{0,200}?[ \"']-p(?=[^\s\"']|[\"']\w)",
        r"\b(?:redis-cli\b[^\n|;&]{0,200}? -a|(?:(?:un)?zip|sqlcmd)\b[^\n|;&]{0,200}? -P) +",
        r"""(?:\bcurl\b[^\n|;]{0,300}?|^[ \t]{0,40})(?<!\S)(?:-u|--user)[ =]?["']?[^\s:"']{0,80}:(?!/)""",
        r"\b(?:echo|printf) +(?:-n +)?(?=[^\n|]{1,200}\|[^\n|]{0,200}(?:-stdin|--with-token|sudo -S|\blogin\b))",
        rf"(?:\bFTP\w{{0,4}}|(?:mysql|MySQLdb|mssql)\.connect)\((?:{_ARGUMENT}, ?){{2}}(?=[\"'])",
        r"(?:-stdin|--with-token) *<<< *",
        r"(?i)\bidentified (?:with \w+ )?by (?=[\"'])",
        r"\blogin \S{1,80}\s{1,40}password (?=\S+(?:$|[\\\"']))",
        r"\b(?:Bearer|Basic) (?=[\w+/.~-]{0,60}[\d=])(?=[\w+/=.~-]{8})",
    )
]
# The secret is the second of two arguments, or the only one: auth=("me", "x"), HTTPBasicAuth("me", "x"), login("x").
_CALL = re.compile(
    r"(?i)(?<!\w)(?!get|read|load|fetch|has)(?P<name>\w{0,40}(?:auth|login|credentials?|creds|authenticate|fernet)"
    r"""|set_?\w{0,20}(?:password|auth_token|access_token|api_key))(?:["']?[ \t]{0,9}[=:][ \t]{0,9}[(\[]|\()"""
    rf"\s{{0,80}}(?P<first>{_ARGUMENT},\s{{0,80}}(?!\w+\s?=))?(?={_ARGUMENT}\s{{0,80}}[,)\]])"
)
_UNPACKING = re.compile(
    rf"(?m)^[ \t]{{0,40}}((?:[\w.]{{1,80}}, ?){{1,9}}[\w.]{{1,80}}) = \(?((?:{_ARGUMENT},? ?){{2,10}})"
)
_COLLECTION = re.compile(r"[\[{][^\[\]{}]{1,2000}[\]}]")
_URL_USER = re.compile(
    r"""://(?P<user>[^\s/:"'?]{0,200})(?::(?!\d{1,5}[/?#,])(?P<password>[^\s"'/]{0,300}|[^\s"'@]{1,100}))?@(?!sha256)"""
    r"""|(?:(?<![\w:/])\w{1,40}:|:thin:\w{1,40}/)(?P<other>[^\s"'@/:]{1,100})@(?:tcp\(|//)"""
)
_WEBHOOK = re.compile(
    r"""(?:(?P<known>\bhooks\.[\w.-]{1,60}/(?:services/)?|\bhc-ping\.com/|/api/webhooks/|\.ifttt\.com/\S{0,80}/key/)"""
    r"""|://[^\s"']{1,200}?/(?:incoming-?)?(?:web)?hooks?(?:b2)?/"""
    r"""|(?i:hook(?:_url)?)["'\]]{0,2} ?[=:] ?["']?https?://[\w.:-]{1,200}/(?!services/|api/webhooks/|webhookb2/))"""
    r"""(?P<path>[\w/@%~=-]{8,})"""
)

# These parts of a cell are not Python code: a string, a comment, a line magic or a shell escape.
_NOT_CODE = re.compile(
    r"""(?P<quote>"{3}|'{3})(?P<long>(?:\\[\s\S]|(?!(?P=quote))[^\\])*)(?P=quote)?"""
    r"""|(?P<mark>["'])(?P<short>(?:\\[\s\S]|(?!(?P=mark))[^\\\n])*)(?P=mark)?"""
    r"""|(?P<body>^%%(?!isolate|time|capture|prun|writefile .*\.py$)[\s\S]*)"""
    r"""|(?P<line>\#.*|(?:^[ \t]{0,80}|(?<== ))(?:!|%(?!time)|(?:export|env) (?=\w))(?:\\\n|.)*)""",
    re.MULTILINE,
)


def find_secrets(text: str, *, is_code: bool = False) -> list[list[Span]]:
    """The spans of each secret, one for each of its lines. In code, an unquoted word is a variable, not a value."""
    keys = list(_private_keys(text))
    lines = re.compile(r"\S(?:.*\S)?")
    found = (
        [line.span() for line in lines.finditer(text, *span)]
        for span in set(_SecretSearch(text, is_code).spans())
        if "PRIVATE KEY" not in text[slice(*span)]
    )
    return [pieces for pieces in (*keys, *found) if pieces]


def _private_keys(text: str) -> Iterator[list[Span]]:
    """The lines of each key. A few lines out of a file may hold only one of its two markers."""
    markers = list(_KEY_MARKER.finditer(text))
    for before, after in zip([None, *markers], [*markers, None], strict=True):
        if (before and before[1] == "BEGIN") or (after and after[1] == "END"):
            start, end = before.end() if before else 0, after.start() if after else len(text)
            lines = [line for line in _KEY_LINE.finditer(text, start, end) if line[0] != MASK]
            long = [len(line[0]) >= 40 or (len(line[0]) >= 16 and looks_random(line[0])) for line in lines]
            if after and any(long):
                long[-1] = True  # The last line is of any length.
            yield [line.span() for line in itertools.compress(lines, long)]


class _SecretSearch:
    def __init__(self, text: str, is_code: bool) -> None:
        self.text, self.is_code = text, is_code
        self.parts = [m.span(m.lastgroup or 0) for m in _NOT_CODE.finditer(text)] if is_code else []
        self.variables: dict[str, Demand] = {}  # The variables that stand where a secret belongs.

    def spans(self) -> Iterator[Span]:
        text = self.text
        yield from (match.span() for match in _SHAPES.finditer(text))
        for match in _MIXED_LITERAL.finditer(text):
            if len(re.findall(r"[a-z][A-Z]", match[0])) >= 3 and looks_random(match[0].replace("/", "")):
                yield match.span()
        yield from self._addresses()
        for pattern in _BEFORE_SECRET:
            for match in pattern.finditer(text):
                literal = _LITERAL.match(text, match.end())
                yield from self._literal(literal, "any") if literal else self._word(match.end(), "any")
        for match in _CALL.finditer(text):
            if match["first"] or "," not in text[match.end() : match.end() + 80].partition(")")[0]:
                yield from self._argument(match.end(), "any" if match["first"] else "unusual")
        for match in _UNPACKING.finditer(text):
            values = re.compile(_ARGUMENT).finditer(text, *match.span(2))
            for name, value in zip(match[1].split(","), values, strict=False):
                if demand := demand_of(name):
                    yield from self._argument(value.start(), demand)
        for pattern in (*_AFTER_NAME[::-1], *_AFTER_NAME[:1] * self.is_code):
            # Assignments are read twice, because a variable gets its value before it is used as a secret.
            yield from self._named(pattern)

    def _addresses(self) -> Iterator[Span]:
        for match in _URL_USER.finditer(self.text):
            user, on_the_web = match["user"] or "", self.text.endswith(("http", "https"), 0, match.start())
            is_token = looks_random(user) or (not match["password"] and on_the_web)
            if is_token or user.startswith("{"):
                yield from self._checked(*match.span("user"), "unusual" if is_token else "random")
            for group in ("password", "other"):
                if match[group] and match[group] != "x-oauth-basic":
                    yield from self._checked(*match.span(group), "any")
        for match in _WEBHOOK.finditer(self.text):
            if match["known"] or re.search(r"\d|[A-Za-z]{16}", match["path"]) or looks_random(match["path"]):
                yield from self._checked(*match.span("path"), "any")

    def _named(self, pattern: re.Pattern[str]) -> Iterator[Span]:
        text, done = self.text, 0
        for match in pattern.finditer(text):
            start, groups = match.end(), match.groupdict()
            if start < done or not (demand := self._demand(match)):
                continue
            if demand != "random" and self._in_code(start) and (items := _COLLECTION.match(text, start)):
                for item in _LITERAL.finditer(text, *items.span()):
                    if text[item.end() : item.end() + 1] != ":":
                        yield from self._value(item.start(), "random")
            # In YAML, a cookie header and `%env`, the value is the rest of the line.
            leads = not self._line_before(match).strip(" \t-") or match["name"].lower().endswith("cookie")
            if groups.get("line") and (rest := _REST_OF_LINE.match(text, start)) and rest[0][0] not in "\"'":
                found = list(self._checked(start, min(rest.end(), self._end_of_part(start)), demand))
            else:
                found = list(self._value(start, demand, whole_line=leads and groups.get("sign") == ":"))
            yield from found
            done = max((end for _, end in found), default=done)
            if (long := _BARE.match(text, start)) and len(long[0]) > 300:
                done = long.end()

    def _demand(self, match: re.Match[str]) -> Demand | None:
        """What the name suggests in the place where it stands."""
        name, sign = match["name"], match.groupdict().get("sign")
        demand = demand_of(name)
        if self.text[match.start() - 1 : match.start()] in ("?", "&") and (demand or name == "code"):
            return "any" if demand in ("any", "unusual") else "unusual"
        if demand is None:
            is_assigned = sign == "=" and name in self.variables and self._in_code(match.start())
            return self.variables[name] if is_assigned else None
        if "prose" in match.groupdict():
            if demand != "any" or self._in_code(match.start()):
                return None
            return "any" if name.isupper() else "unusual"
        before = self._line_before(match)
        if match[0].lower().startswith("pass:") and (name.isupper() or before.strip(" -")):
            return None  # It is a test's result, or "first pass: count".
        if before.endswith("://"):
            return None  # It is the user's name in an address.
        if (
            name.lower().endswith("token")
            and demand == "unusual"
            and (name.isupper() or _IN_CALL.search(before))
        ):
            return "long"  # In `token = "word"` it may be a piece of text.
        if " =" in match[0] and re.fullmatch(r"\s*(?:[\w.]+, ?)+", before):
            return None  # The last name of an unpacking does not get the first value.
        return demand

    def _line_before(self, match: re.Match[str]) -> str:
        return self.text[max(match.start() - 200, 0) : match.start()].rpartition("\n")[2]

    def _value(self, start: int, demand: Demand, *, whole_line: bool = False) -> Iterator[Span]:
        """The value that starts here, if it is a secret."""
        if literal := _LITERAL.match(self.text, start):
            return self._literal(literal, demand)
        if self._in_code(start):
            return self._expression(start, demand, whole_line)
        return self._word(start, demand, whole_line)

    def _argument(self, start: int, demand: Demand) -> Iterator[Span]:
        """Like `_value`, for a call's argument, which is code even if a traceback quotes it."""
        literal = _LITERAL.match(self.text, start)
        return self._literal(literal, demand) if literal else self._expression(start, demand, False)

    def _expression(self, start: int, demand: Demand, whole_line: bool) -> Iterator[Span]:
        word = _BARE.match(self.text, start)
        if word is None or _EXPRESSION.fullmatch(word[0]):
            return
        value = word[0].rstrip(")]:,")
        self._note_variable(value, demand)
        # A few lines torn out of a long string are taken for code, though they may be YAML.
        torn = whole_line and self.text[word.end() : word.end() + 1] in "\n" and word[0] == value
        if demand == "any" and re.fullmatch(r"(?=.*\d).{6,}" if torn else r"\d{4,}", value[:300]):
            yield start, start + len(value)

    def _word(self, start: int, demand: Demand, whole_line: bool = False) -> Iterator[Span]:
        text, limit = self.text, self._end_of_part(start)
        if scheme := _SCHEME.match(text, start):
            start = scheme.end()
        word = _BARE.match(text, start, limit)
        if word is None or _EXPRESSION.fullmatch(word[0]):
            return
        value = word[0].rstrip(")].:")
        if _PROSE.fullmatch(value) or _SENTENCE.match(text, start):
            return
        if not self.is_code and _KEYWORD_ARGUMENT.match(text, start):
            return
        rest = _REST_OF_LINE.match(text, start, limit) if whole_line else None
        if rest and is_secret(value, demand) and not re.search("[\"']", rest[0]):
            value = rest[0]
        yield from self._checked(start, start + len(value), demand)

    def _note_variable(self, name: str, demand: Demand) -> None:
        if name.isidentifier():
            self.variables.setdefault(name, "any" if demand == "any" else "random")

    def _literal(self, literal: re.Match[str], demand: Demand) -> Iterator[Span]:
        start, end = literal.span(literal.lastindex or 0)
        # In `input("Password: ")`, the quote after the name closes a string.
        if self._in_code(start) or (not self.is_code and self.text[start : start + 1] in ") ,"):
            return
        if scheme := _SCHEME.match(self.text, start, end):
            start = scheme.end()
        for span in self._checked(start, min(end, self._end_of_part(start)), demand):
            yield span
            # Python joins the literals that follow.
            while self._in_code(literal.end()) and (
                gap := re.compile(r"\s*\+? ?").match(self.text, literal.end())
            ):
                following = _LITERAL.match(self.text, gap.end())
                if not following or following.lastindex != 6 or not is_secret(following[6], "unusual"):
                    break
                literal = following
                yield literal.span(6)

    def _checked(self, start: int, end: int, demand: Demand) -> Iterator[Span]:
        value = self.text[start:end]
        if reference := re.fullmatch(r"\$?\{(\w+)\}|\$(\w+)", value):
            self._note_variable(reference[1] or reference[2], demand)
        if is_secret(value, demand):
            yield start, end

    def _part(self, position: int) -> Span | None:
        index = bisect.bisect_right(self.parts, (position, len(self.text))) - 1
        return self.parts[index] if index >= 0 and position < self.parts[index][1] else None

    def _in_code(self, position: int) -> bool:
        return self.is_code and self._part(position) is None

    def _end_of_part(self, position: int) -> int:
        """Where a value that starts here must end: with the string or comment that it is in, or with the text."""
        return (self._part(position) or (0, len(self.text)))[1]
