"""Run the same cells in place and isolated, and compare all that a user would see."""

import re

from .kernel import ANSI

VOLATILE = re.compile(r"0x[0-9a-f]+|In ?\[\d+\]|[0-9a-f]{32}|/tmp/\S+|# %%isolate.*")


def seen(result):
    """A cell's outputs in order, with each run of one stream joined."""
    outputs = []
    for message in result.messages:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            if outputs and outputs[-1][0] == content["name"]:
                outputs[-1][1] += content["text"]
            else:
                outputs.append([content["name"], content["text"]])
        elif kind in ("execute_result", "display_data", "update_display_data"):
            if "ipytriage" not in content["metadata"]:
                outputs.append([kind, f"{sorted(content['data'])} {content['data'].get('text/plain')}"])
        elif kind == "error":
            outputs.append([kind, "\n".join(content["traceback"])])
        elif kind == "clear_output":
            outputs.append([kind, str(content["wait"])])
    return [(kind, VOLATILE.sub("…", ANSI.sub("", text))) for kind, text in outputs] + [result.error]


def run_case(kernel, case, line=None):
    """Returns each cell's result. Without `line`, every cell runs in place."""
    results = []
    for cell in case.cells:
        # In place, a comment keeps the lines where the editor has them. A cell magic has to come first.
        top = line or (None if cell.source.startswith("%%") else "# %%isolate")
        run = kernel.ok if cell.role == "setup" else kernel.run
        results.append(run(f"{top}\n{cell.source}" if top and cell.role == "isolate" else cell.source))
    return results
