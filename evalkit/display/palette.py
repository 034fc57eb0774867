"""The color palette: Okabe and Ito's, which is color-blind safe on light and dark backgrounds."""

PASS_COLOR = "#2b87c8"
FAIL_COLOR = "#d55e00"
ERROR_COLOR = "#e69f00"
NEUTRAL_COLOR = "#757d8a"  # contrast ratio over 4:1 against both white and black
STATUS_COLORS = {"pass": PASS_COLOR, "fail": FAIL_COLOR, "error": ERROR_COLOR}
SERIES_COLORS = [PASS_COLOR, ERROR_COLOR, "#009e73", "#cc79a7", FAIL_COLOR, "#56b4e9"]


def to_rgba(hex_color: str, opacity: float) -> str:
    """Convert a `#rrggbb` color to a CSS `rgba()` color with an `opacity` from 0 to 1."""
    red, green, blue = bytes.fromhex(hex_color[1:])
    return f"rgba({red},{green},{blue},{opacity})"
