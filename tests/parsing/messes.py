"""What happens to a trace on its way from a terminal to a paste."""

import base64
import html
import json
import quopri
import re
import textwrap

BAR = "Epoch 3:  45%|████▌     | 45/100 [00:12<00:15,  3.61it/s, loss=0.42]"
PAGER = "--Type <RET> for more, q to quit, c to continue without paging--"


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def prefixed(prefix):
    """`{n}` in the prefix counts the lines."""
    return lambda text: "".join(
        f"{prefix.format(n=number)}{line}\n" for number, line in enumerate(text.splitlines(), 10)
    )


def cut_at(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


def filled(width):
    return each_line(lambda line: textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False))


def typographic(text):
    text = re.sub(r'"([^"\n]*)"', r"“\1”", text).replace("'", "’")
    return text.replace("...", "…").replace("../", "…/").replace("---p", "—p")


def chained(*messes):
    def apply(text):
        for mess in messes:
            text = mess(text)
        return text

    return apply


# These leave even the quoted output as it was.
LOSSLESS = {
    "quoted": prefixed("> "),
    "quoted twice": prefixed("> > "),
    "quoted tightly": prefixed(">>"),
    "commented": prefixed("# "),
    "commented in C": prefixed("// "),
    "indented": prefixed("    "),
    "unindented": each_line(str.strip),
    "double spaced": each_line(lambda line: line + "\n"),
    "torchrun rank": prefixed("[rank3]: "),
    "srun label": prefixed(" 3: "),
    "mpirun tag": prefixed("[1,3]<stderr>:"),
    "host": prefixed("gpu-node07: "),
    "compose": prefixed("trainer-1  | "),
    "compose with no number": prefixed("trainer  | "),
    "docker build": prefixed("#7 41.{n} "),
    "SGLang": prefixed("[2025-04-12 10:02:{n} DP0 TP3] "),
    "ray": prefixed("\x1b[36m(Trainer pid=4410)\x1b[0m "),
    "ISO time": prefixed("2025-04-12T10:02:{n}.4801234Z "),
    "logging": prefixed("2025-04-12 10:02:11,{n} - ERROR - "),
    "bracketed time": prefixed("[10:02:{n}] "),
    "syslog": prefixed("Apr 12 10:02:{n} gpu07 python[4410]: "),
    "Colab's log": prefixed("Apr 12, 2025, 10:02:{n} AM\tWARNING\t"),
    "time, host and rank": prefixed("> 2025-04-12 10:02:{n} node3: [rank1]: "),
    "colours": each_line(lambda line: re.sub(r"\w+", "\x1b[1;31m\\g<0>\x1b[0m", line)),
    "colours without the escape": each_line(lambda line: f"[0;31m{line}[0m"),
    "colours spelled out": each_line(lambda line: f"^[[31m{line}^[[0m"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "BOM in a str": lambda text: "\ufeff" + text,
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "after a hole of zeros": lambda text: bytes(4096) + text.encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "typographic": typographic,
    "fenced": lambda text: f"```text\n{text}```",
    "HTML": lambda text: f"<pre><code>{html.escape(text)}</code></pre>",
    "pager": each_line(lambda line: f"{line}\n{PAGER}"),
    "progress bar before": lambda text: f"\r{BAR}\r{BAR}{text}",
    "progress bar before each line": prefixed(BAR),
    "progress bar after each line": each_line(lambda line: f"{line}\r{BAR}"),
    "Docker's JSON log": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
}

LOSSY = {
    "quoted-printable": lambda text: (
        "Content-Transfer-Encoding: quoted-printable\n\n" + quopri.encodestring(text.encode()).decode()
    ),
    "quoted-printable with no header": lambda text: quopri.encodestring(text.encode()),
    "base64": lambda text: (
        "Content-Transfer-Encoding: base64\n\n" + base64.encodebytes(text.encode()).decode()
    ),
    "in a post": lambda text: f"Hello all,\nmy run ends like this:\n\n{text}\nWhat can I try?\n",
    "cut at 80 columns": cut_at(80),
    "cut at 100 columns": cut_at(100),
    "cut at 80 columns and quoted": chained(cut_at(80), prefixed("> ")),
}

FILLED = {
    "filled to 72 columns": filled(72),
    "filled to 78 columns and quoted": chained(filled(78), prefixed("> ")),
}
