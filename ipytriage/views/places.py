"""Name a file and line as the user knows them."""

from ..common.user_code import file_name, is_cell_file, path_in_library
from ..report import Frame, Report
from .phrases import clip


def in_this_cell(report: Report, file: str | None) -> bool:
    return file is not None and file == report.cell_file


def editor_line(report: Report, file: str | None, line: int) -> int:
    """The number beside this line in the editor, which counts the %%isolate line too."""
    return line + report.cell_offset if in_this_cell(report, file) else line


def file_label(report: Report, file: str) -> str:
    if in_this_cell(report, file):
        return "this cell"
    if file.startswith("<timed "):
        return "the code under %%time"
    if is_cell_file(file):
        return "a cell" if report.origin == "trace" or report.activity else "another cell"
    return clip(path_in_library(file[-1000:]) or file_name(file), 120)


def line_label(report: Report, file: str | None, line: int | None) -> str:
    """A place such as 'line 7 of this cell', or as much of that as is known."""
    number = line and f"line {editor_line(report, file, line)}"
    return " of ".join(part for part in (number, file and file_label(report, file)) if part)


def frame_place(report: Report, frame: Frame) -> str:
    if frame.kind == "python":
        return line_label(report, frame.file, frame.line)
    library = clip(file_name(frame.library or ""), 120)
    if library and frame.offset is not None:
        library += f"+{frame.offset:#x}"
    elif not library and frame.address is not None:
        library = f"{frame.address:#x}"
    source = frame.file and clip(file_name(frame.file), 120) + (f":{frame.line}" if frame.line else "")
    return ", ".join(part for part in (source, library) if part)


def source_lines(report: Report, frame: Frame, around: int) -> list[tuple[int | None, str, bool]]:
    """The frame's line and its neighbours, as (number, text, whether it is the frame's own)."""
    context, start = frame.context, frame.context_start
    if not context and report.cell and in_this_cell(report, frame.file):
        context, start = tuple(report.cell.split("\n")), 1
    if frame.line is None or start is None or not 0 <= frame.line - start < len(context):
        number = frame.line and editor_line(report, frame.file, frame.line)
        return [(number, clip(frame.source), True)] if frame.source else []
    numbers = range(max(start, frame.line - around), min(start + len(context), frame.line + around + 1))
    texts = {number: clip(context[number - start].rstrip()) for number in numbers}
    written = [number for number, text in texts.items() if text or number == frame.line]
    indent = min((len(text) - len(text.lstrip()) for text in texts.values() if text), default=0)
    return [
        (editor_line(report, frame.file, number), texts[number][indent:], number == frame.line)
        for number in range(written[0], written[-1] + 1)
    ]
