"""What the user is told before agreeing to re-runs."""

from .landlock import is_available

_EFFECTS = "what the cell does to files and the network happens each time."
_CONFINED = (
    "your files are read-only to these runs, which write in a scratch folder. What the cell does on the network, "
    "or through other programs that are running, happens each time."
)
_CAREFUL = "So it removes only statements that provably have no effect on the rest."


def warning(command: str, budget: float, allow_writes: bool = False) -> str:
    opening = (
        f"This runs the cell again many times, for up to {budget / 60:.3g} minutes. "
        "Your variables stay as they are,"
    )
    if command != "minimize":
        return f"{opening} but {_EFFECTS}"
    if is_available() and not allow_writes:
        return f"{opening} and {_CONFINED}"
    why = (
        "You have allowed it to write"
        if allow_writes
        else "This system has no Landlock to protect your files"
    )
    return f"{opening} but {_EFFECTS} {why}. {_CAREFUL}"
