"""JSON values as the text that the model reads."""

from collections.abc import Iterator

from jev_dataset.records.values import Json


def _lines(value: dict[str, Json] | list[Json], margin: str) -> Iterator[str]:
    deeper = margin + "  "
    if isinstance(value, dict):
        for key, item in value.items():
            shown = "\n" + "\n".join(_lines(item, deeper)) if isinstance(item, dict | list) else f" {item}"
            yield f"{margin}{key}:{shown}"
    else:
        for item in value:
            shown = "\n".join(_lines(item, deeper)).strip() if isinstance(item, dict | list) else str(item)
            yield f"{margin}- {shown}"


def is_empty(value: Json) -> bool:
    """Tell whether a value gives a model nothing to read. Zero and false do give it something."""
    return value in (None, "", [], {})


def render(value: Json) -> str:
    """Return a value as a model reads it.

    Objects are `key: value` lines and lists are `- item` lines, nested by two spaces.
    """
    return "\n".join(_lines(value, "")) if isinstance(value, dict | list) else str(value)


def render_as_kev(value: Json, margin: str = "") -> str:
    """Render as `render`, except that null is nothing, and a list's item is stripped only on the left."""
    deeper = margin + "  "
    if isinstance(value, list):
        return "\n".join(f"{margin}- {render_as_kev(item, deeper).lstrip()}" for item in value)
    if isinstance(value, dict):
        gaps = ("\n" if isinstance(item, dict | list) else " " for item in value.values())
        return "\n".join(f"{margin}{key}:{gap}{render_as_kev(value[key], deeper)}" for key, gap in zip(value, gaps))
    return "" if value is None else str(value)
