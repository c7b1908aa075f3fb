"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence


def printable(text: str, keep: str = "") -> str:
    """Control characters and direction overrides as escapes, so that they cannot act on a page or a terminal."""
    if text.isprintable():
        return text
    keep += "\xa0\u200c\u200d\u3000"  # spaces and joiners that ordinary text needs
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def code(text: str) -> str:
    """Inline code that is safe in a table cell too."""
    text = printable(text).replace("|", "\\|")
    padding = " " if "`" in text or not text else ""
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"


def block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
