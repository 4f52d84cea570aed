"""Lets a test write a cell as an indented block."""


def dedented(block):
    """The lines between the quotes, less the indentation of the closing quotes.

    Unlike `textwrap.dedent`, it leaves alone the unindented lines of a value that an f-string has put in.
    """
    first, *lines, margin = block.split("\n")
    assert not first and not margin.strip(), "The quotes need lines of their own."
    return "\n".join(line.removeprefix(margin) for line in lines)
