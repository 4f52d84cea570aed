"""What the user is told before agreeing to re-runs."""


def warning(command: str, budget: float) -> str:
    return (
        f"This runs the cell again many times, for up to {budget / 60:.3g} minutes. Your "
        "variables stay as they are, but what the cell does to files and the network happens each time."
    )
