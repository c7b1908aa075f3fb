"""What a source of a corpus is, in Python and in `corpus.yaml`. `train` takes its sources in the same form."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..errors import JevError, pick, show
from ..io.outputs import PathLike
from ..reader import Data, Purpose, Reader, ReadingOptions, rereadable
from ..tables.settings import read_settings

Described: TypeAlias = "Data | Mapping[str, object] | Source"
_KEYS = ("data", "name", "max_records", "licence", "split", "wordings")
_NUMBERS = {"max_records": int, "size": int, "seed": int, "num_proc": int, "derive_nouls": float}
_OF_CORPUS = ("sources", "balance", "exclude", "hold_out", *_NUMBERS)


def check_count(name: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1):
        raise JevError("wrong setting", f"`{name}` is a positive whole number, not {show(value)}")


@dataclass(frozen=True)
class Source:
    """One data set of a corpus.

    Attributes:
        name: What its records get as their `source`. Without one, a record keeps its own, or gets one of `names_of`.
        split: The one split to take, as training data. By default every split goes to the corpus's of the same kind.
        wordings: By a question's name, the instructions from which each record draws one.
    """

    data: Data
    name: str | None = None
    max_records: int | None = None
    licence: str | None = None
    split: str | None = None
    wordings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    reading: ReadingOptions = field(default_factory=ReadingOptions)

    def __post_init__(self) -> None:
        check_count("max_records", self.max_records)
        if wrong := [key for key in ("name", "licence", "split") if not isinstance(getattr(self, key), str | None)]:
            raise JevError("wrong setting", f"`{wrong[0]}` is a text, not {show(getattr(self, wrong[0]))}")
        lists = self.wordings.values() if isinstance(self.wordings, Mapping) else [None]
        if not all(isinstance(texts, list | tuple) and texts and all(map(str, texts)) for texts in lists):
            raise JevError("wrong setting", f"`wordings` has a list of texts for a question, not {show(self.wordings)}")

    @classmethod
    def of(cls, described: Described, other_keys: Collection[str] = ()) -> "Source":
        """Take data, or a dict with `data` and settings. The caller reads the `other_keys` of that dict itself."""
        if isinstance(described, cls):
            return described
        if not isinstance(described, Mapping) or "data" not in described:
            return cls(rereadable(described))  # type: ignore[arg-type]
        given: dict[str, Any] = {"licence" if key == "license" else key: value for key, value in described.items()}
        known = [*_KEYS, *ReadingOptions.__annotations__, *other_keys]
        if unknown := sorted(given.keys() - set(known)):
            raise JevError("unknown setting", f"{show(unknown)}; a source's settings are {', '.join(known)}")
        settings = {key: given[key] for key in _KEYS[1:] if given.get(key) is not None}
        return cls(rereadable(given["data"]), **settings, reading=pick(ReadingOptions, given))

    def reader(self, shared: ReadingOptions, purpose: Purpose) -> Reader:
        return Reader.of(self.data, self.split, {**shared, **self.reading}, purpose)

    def default_name(self, number: int, with_folder: bool) -> str:
        """Return the name of a source that was given none: its Hub id, or its file's without the extensions."""
        if not isinstance(self.data, str | os.PathLike):
            return f"source {number}"
        name = os.fspath(self.data)
        if os.path.exists(name) or os.path.isabs(name) or "*" in name or "://" in name:
            path = Path(os.path.abspath(name))
            stem = path.name.partition(".")[0].strip("*") or f"source {number}"
            name = f"{path.parent.name}/{stem}" if with_folder else stem
        return "/".join(filter(None, [name, self.reading.get("config")]))


def names_of(sources: Sequence[Source]) -> list[str]:
    """Return a different name for each source. Equal ones get their folder's name, or else a number."""
    if twice := [name for name, count in Counter(source.name for source in sources).items() if name and count > 1]:
        raise JevError("wrong setting", f"two sources have the name {show(twice[0])}")
    names = [source.name or source.default_name(number, False) for number, source in enumerate(sources, 1)]
    for is_numbered in (False, True):
        counts = Counter(names)
        for place, source in enumerate(sources):
            if counts[names[place]] > 1 and not source.name:
                names[place] = source.default_name(place + 1, not is_numbered) + f" {place + 1}" * is_numbered
    return names


def _beside(folder: Path, value: Any) -> Any:
    """Return a path of the file as seen from the file's folder. What is not there may be a Hub id."""
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    if isinstance(value, dict):
        return {key: _beside(folder, item) for key, item in value.items()}
    is_here = isinstance(value, str) and ((folder / value).exists() or ("*" in value and "://" not in value))
    return str(folder / value) if is_here else value


def _typed(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with their numbers, since the file is read as text."""
    typed = {key: value for key, value in settings.items() if value is not None}
    for key in typed.keys() & _NUMBERS.keys():
        try:
            typed[key] = _NUMBERS[key](str(typed[key]))
        except ValueError:
            raise JevError("wrong setting", f"`{key}` is a number, not {show(typed[key])}") from None
    return typed


def _listed(folder: Path, entries: Any) -> list[Any]:
    sources = []
    for entry in entries if isinstance(entries, list) else [entries]:
        source = _typed(entry) if isinstance(entry, dict) else {"data": entry}
        if not source.get("data"):
            raise JevError("wrong setting", f"a source needs `data`, and {show(entry)} has none")
        source["data"] = _beside(folder, source["data"])
        if isinstance(source.get("questions"), str):
            source["questions"] = str(folder / source["questions"])
        Source.of(source)
        sources.append(source)
    return sources


def read_corpus(path: PathLike) -> dict[str, Any]:
    """Return the keywords of `mix` in a YAML or JSON file. Its paths count from its own folder."""
    try:
        content = read_settings(os.fspath(path))
        content = {"sources": content} if isinstance(content, list) else content
        if not isinstance(content, dict) or not content.get("sources"):
            raise JevError("no sources", "list them under `sources`")
        if unknown := sorted(content.keys() - set(_OF_CORPUS)):
            raise JevError("unknown setting", f"{show(unknown)}; the settings are {', '.join(_OF_CORPUS)}")
        settings = _typed(content)
        for key in settings.keys() & {"sources", "exclude"}:
            settings[key] = _listed(Path(path).parent, settings[key])
        return settings
    except JevError as error:
        raise error.at(os.fspath(path)) from None
