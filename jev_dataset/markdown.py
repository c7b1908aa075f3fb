"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence

from .display import printable

_MARKER = "<!-- jev-dataset: {} of {} -->"


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def code(text: str) -> str:
    """Return inline code that is safe in a table cell too."""
    text = printable(text).replace("|", "\\|")
    padding = " " if "`" in text or not text else ""
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"


def block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _section(name: str) -> re.Pattern[str]:
    start, end = (re.escape(_MARKER.format(word, name)) for word in ("start", "end"))
    return re.compile(rf"^{start}\r?$(?:(?!^{start}).)*?^{end}(?=\r?$)", re.MULTILINE | re.DOTALL)


def has_section(text: str, name: str) -> bool:
    return bool(_section(name).search(text))


def with_section(text: str, name: str, content: str, before: str = "") -> str:
    """Return a document with new content between the markers of that name. All else in it stays as it is.

    A section that is new goes in front of the one named `before`, or else at the end.
    """
    marked = "\n\n".join([_MARKER.format("start", name), content.strip(), _MARKER.format("end", name)])
    if present := _section(name).search(text):
        return text[: present.start()] + marked + text[present.end() :]
    if following := _section(before).search(text):
        return f"{text[: following.start()]}{marked}\n\n{text[following.start() :]}"
    return text + "\n" * (1 if text.endswith("\n") or not text else 2) + marked + "\n"
