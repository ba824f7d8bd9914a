"""Quantities as people read them."""


def format_bytes(size: float) -> str:
    """Formats a byte count in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    """Formats a duration in the largest unit that keeps it above one."""
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.5g} {unit}"
    return f"{seconds * 1e6:.5g} us"


def format_cost(cost: float | None, unit: str) -> str:
    """Formats an objective value in `unit`: "s", "bytes", or "" for the input's own unit."""
    if cost is None:
        return "-"
    if unit == "s":
        return format_seconds(cost)
    if unit == "bytes":
        return format_bytes(cost)
    return f"{cost:,}" if isinstance(cost, int) else f"{cost:.6g}"
