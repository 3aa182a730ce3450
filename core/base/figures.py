"""Figures as people read them."""


def three_digits(value: float) -> str:
    """Gives three significant digits, but 1034 where Python would write 1.03e+03."""
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"


def in_ms(milliseconds: float) -> str:
    return f"{three_digits(milliseconds)} ms"
