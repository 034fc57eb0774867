"""Formatting of rates, costs and durations. None is formatted as "unknown", never as 0."""


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage, such as "92.5%"."""
    return "unknown" if fraction is None else f"{fraction:.1%}"


def format_points(difference: float) -> str:
    """Format a difference of rates in percentage points, such as "+2.5". Zero has no sign."""
    return f"{100 * difference:+.1f}".replace("-0.0", "0.0").replace("+0.0", "0.0")


def format_usd(usd: float | None) -> str:
    """Format US dollars with 2 decimals, or with 4 or 6 for an amount under $1."""
    if usd is None:
        return "unknown"
    if usd == 0 or abs(usd) >= 1:
        return f"${usd:,.2f}"
    return f"${usd:.4f}" if abs(usd) >= 0.001 else f"${usd:.6f}"


def format_duration(seconds: float | None) -> str:
    """Format a duration, such as "1.25 s", "40 ms" or "<1 ms"."""
    if seconds is None:
        return "unknown"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
