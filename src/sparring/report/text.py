"""How numbers and long texts are written on a page."""

from typing import Any


def number(value: float | None, digits: int = 3) -> str:
    """A number with so many significant digits, but with all those before the point."""
    if value is None:
        return ""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:z.{digits}g}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def shortened(value: Any, most: int = 80) -> str:
    """Text without its middle, as a reply's answer is at its end. Where there is room, it says how much is gone."""
    text = str(value)
    if len(text) <= most:
        return text
    half = most // 2
    gap = f"\n[… {len(text) - 2 * half:,} characters left out …]\n" if most > 200 else "…"
    return text[:half] + gap + text[-half:]
