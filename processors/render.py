"""JSON values as the text that the model reads."""

from collections.abc import Iterator
from typing import Any


def _lines(value: dict[str, Any] | list[Any], margin: str) -> Iterator[str]:
    deeper = margin + "  "
    if isinstance(value, dict):
        for key, item in value.items():
            nested = isinstance(item, dict | list)
            yield f"{margin}{key}:" + ("\n" + "\n".join(_lines(item, deeper)) if nested else f" {item}")
    else:
        for item in value:
            nested = isinstance(item, dict | list)
            yield f"{margin}- " + ("\n".join(_lines(item, deeper)).strip() if nested else str(item))


def render(value: Any) -> str:
    """Text as it is; objects as `key: value` lines and lists as `- item` lines, nested by two spaces."""
    return "\n".join(_lines(value, "")) if isinstance(value, dict | list) else str(value)


def render_option(kind: str, name: str, description: Any) -> str:
    if kind == "score":
        return render(description)
    if description in (None, "", [], {}):
        return name
    text = render(description)
    return f"{name}: {text.strip() if kind == 'noul' else text}"
