"""Sizes and times, written for people to read."""

SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def size_exponent(size: float) -> int:
    """The index in SIZE_UNITS of the unit in which this many bytes need at most three digits."""
    return sum(abs(size) >= 1000 * 1024**exponent for exponent in range(len(SIZE_UNITS) - 1))


def size_text(size: float) -> str:
    """A number of bytes, such as "512 B", "1.5 GiB" or "640 MiB"."""
    exponent = size_exponent(size)
    scaled = size / 1024**exponent
    return f"{scaled:.{1 if exponent and scaled < 100 else 0}f} {SIZE_UNITS[exponent]}"


def duration_text(seconds: float) -> str:
    """A length of time, such as "40 ms", "2.5 s" or "3 min 20 s"."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    minutes = seconds // 60
    if minutes < 60:
        return f"{minutes:.0f} min {seconds % 60 // 1:.0f} s"
    return f"{minutes // 60:.0f} h {minutes % 60:.0f} min"
