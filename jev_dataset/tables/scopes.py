"""`each`: the items of a row's lists, each of which gives a question."""

from collections.abc import Iterator, Mapping

from ..errors import JevError, show
from ..records.values import Json, JsonObject
from .cells import ABSENT, cell_at, roots_of, unpacked


def _items(value: Json, path: str) -> list[Json]:
    """Return a list's items. `datasets` stores a list of objects as one object of lists, which is turned back."""
    if isinstance(value, Mapping) and value and all(isinstance(cells, list) for cells in value.values()):
        return list(_side_by_side({key: cells for key, cells in value.items() if isinstance(cells, list)}))
    if value is not None and value != "" and not isinstance(value, list):
        raise JevError("`each` is not a list", f"{show(path)} holds {show(value)}")
    return value if isinstance(value, list) else []


def _side_by_side(lists: Mapping[str, list[Json]]) -> Iterator[JsonObject]:
    if len(set(map(len, lists.values()))) > 1:
        raise JevError("lists of different lengths", show({name: len(items) for name, items in lists.items()}))
    return (dict(zip(lists, cells)) for cells in zip(*lists.values()))


def _within(scope: JsonObject, value: Json, path: str, whole: str) -> Iterator[JsonObject]:
    """Yield the scopes at `path` inside `value`, through whatever lists are on the way."""
    value = unpacked(value)
    if isinstance(value, list):
        for item in value:
            yield from _within({**scope, **item} if isinstance(item, Mapping) else scope, item, path, whole)
        return
    key, rest = next((root for root in roots_of(path) if isinstance(value, Mapping) and root[0] in value), ("", None))
    if not key or not isinstance(value, Mapping):
        raise JevError("no such column", f"`each` is {show(whole)}, and {show(value)} has no {show(path)}")
    inner = unpacked(value[key])
    if rest is not None:
        yield from _within({**scope, **inner} if isinstance(inner, Mapping) else scope, inner, rest, whole)
        return
    for item in _items(inner, whole):
        yield {**scope, key: item, whole: item, **(item if isinstance(item, Mapping) else {})}


def scopes_of(row: JsonObject, each: list[str]) -> list[JsonObject]:
    """Return the row once for each item, with the item's fields over those of whatever holds it."""
    if not each:
        return [row]
    if len(each) == 1:
        return list(_within(row, row, each[0], each[0]))
    if missing := [path for path in each if cell_at(row, path, ABSENT) is ABSENT]:
        raise JevError("no such column", f"`each` names {show(missing)}")
    lists = {path: _items(unpacked(cell_at(row, path)), path) for path in each}
    by_last_key = ({path.rpartition(".")[2]: item[path] for path in each} | item for item in _side_by_side(lists))
    return [{**row, **item} for item in by_last_key]
