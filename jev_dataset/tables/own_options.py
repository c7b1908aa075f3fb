"""Questions that take a cell for each option: options that each row brings itself, and counts of votes."""

import math
import os
import string
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import JevError, show
from ..records.questions import as_text, position
from ..records.record import is_blank
from ..records.values import MAX_OPTIONS, Json, JsonObject
from .cells import bracketed, cell_at, is_dash, is_not_available, label_text, number_in, unpacked
from .columns import Column, about

_NAMES = ("label", "key", "id", "name")
_TEXTS = ("text", "content", "value", "description")


class Offered(NamedTuple):
    """A row's options, and the option at each place as the row writes them. An empty place has None."""

    options: JsonObject
    places: list[str | None]


def _is_gap(cell: Json) -> bool:
    return is_blank(cell) or cell == "nan"  # which is how pandas writes a missing value


def _offered_in(cell: Json) -> Offered:
    """Read a row's options from texts; from objects with a label and a text; from one object with a list of each; or
    from name → text. A text that comes again is the same option.
    """
    if isinstance(cell, dict) and cell and all(isinstance(values, list) for values in cell.values()):
        columns: dict[str, list[Json]] = {key: list(values) for key, values in cell.items() if isinstance(values, list)}
        cell = [dict(zip(columns, row)) for row in zip(*columns.values())]
    if isinstance(cell, dict):
        return _offered_by_name(cell)
    if not isinstance(cell, list):
        raise JevError("options are not a list", f"{show(cell)}; if each has a column, give `criteria_columns`")
    offered = Offered({}, [])
    for item in cell:
        parts = [item]
        if isinstance(item, dict):
            parts = [item[key] for keys in (_NAMES, _TEXTS) for key in [key for key in keys if key in item][:1]]
            if not any(key in item for key in _TEXTS):
                raise JevError("option without a text", f"{show(item)} has none of {show(_TEXTS)}")
        name = None if _is_gap(parts[-1]) else label_text(parts[0])
        text = parts[1] if len(parts) > 1 else None
        if name is not None and offered.options.setdefault(name, text) != text:
            raise JevError("option listed twice", show(name))
        offered.places.append(name)
    return offered


def _offered_by_name(cells: JsonObject) -> Offered:
    options = {name: text for name, text in cells.items() if not _is_gap(text)}
    return Offered(options, [name if name in options else None for name in cells])


def _letter(place: int) -> str:
    return string.ascii_uppercase[place] if place < len(string.ascii_uppercase) else str(place + 1)


def merely_count(names: list[str]) -> bool:
    """Tell whether names differ only in a letter or a number, as `sol1` and `sol2` or `reply_a` and `reply_b` do."""
    before = len(os.path.commonprefix(names))
    after = len(os.path.commonprefix([name[before:][::-1] for name in names]))
    marks = [name[before : len(name) - after] for name in names]
    return all(mark.isdecimal() or len(mark) == 1 for mark in marks)


def _options_named(label: str, options: JsonObject) -> list[str]:
    """Return the options whose name or text is the label. Failing that, numbers are compared by their value."""
    spellings = {name: [name] if text is None else [name, as_text(text)] for name, text in options.items()}
    named = [name for name in options if label in spellings[name]]
    number = number_in(label)
    if named or number is None:
        return named
    return [name for name in options if number in map(number_in, spellings[name])]


class OwnOptions(Column):
    """A label is an option's name or its text; or else its place, as a letter or a number."""

    def __init__(self, name: str, spec: Json) -> None:
        super().__init__(name, spec)
        self._lowest = math.inf
        self._reaches_last = False
        self._unmatched = 0  # numbers that are no option of their row
        self._first_unmatched = ("", "", 0)  # its text, its file and its line
        self._matched = Counter[float]()  # the other numbers, by how far each is from its option's place
        self._starts = {0, 1}  # those from which every number could count a place
        self._has_other_options = False  # whose texts could not be places
        self._right = Counter[str]()  # the right options or their places, until there are two

    def _offered(self, row: JsonObject) -> Offered:
        if "criteria_column" in self.row_columns:
            return _offered_in(unpacked(cell_at(row, self.row_columns["criteria_column"])))
        cells = {str(name): cell_at(row, str(name)) for name in self.row_columns["criteria_columns"]}
        return _offered_by_name({name: None if is_blank(cell) else label_text(cell) for name, cell in cells.items()})

    def _row_labels(self, row: JsonObject, options: JsonObject) -> list[str] | None:
        """Return the row's labels, or None if it has none. A dash or -1 means that, unless it is one of its options."""
        cell = cell_at(row, self.columns[0])
        if self.kind == "multi":
            cell = self._parts(cell, self.columns[0])
        elif isinstance(cell, str) and not _options_named(cell.strip(), options):
            cell = items if isinstance(items := unpacked(cell), list) else bracketed(cell) or cell
        is_option = self.kind != "multi" and isinstance(cell, list) and _options_named(label_text(cell), options)
        cells = cell if isinstance(cell, list) and not is_option else [cell]
        labels = [label_text(part) for part in cells if not is_blank(part)]
        blanks = [label for label in labels if is_dash(label) or number_in(label) == -1]
        meant = [label for label in labels if label not in blanks or _options_named(label, options)]
        if self.kind != "multi" and len(set(meant)) > 1:
            raise JevError("several answers in one row", f"{show(meant)}; give `type: multi` if a row may have more")
        return meant if meant or cell == [] else None

    def observe(self, row: JsonObject, file: str, line: int) -> None:
        if self.columns == [self.best]:
            return
        try:
            options, places = self._offered(row)
            labels = self._row_labels(row, options) or []
        except JevError:
            return  # the row is refused when it is read
        for label in labels:
            named = _options_named(label, options)
            if len(self._right) < 2 and (named or len(label) <= 2):
                self._right[named[0] if named else label] += 1
            number = number_in(label)
            if number is not None and self._starts:
                numbers = {number_in(as_text(name if text is None else text)) for name, text in options.items()}
                self._has_other_options |= not numbers <= set(range(len(places) + 1))
                is_name = options.get(label) is not None
                self._starts = {start for start in self._starts if not is_name and number - start in range(len(places))}
            if number is None or number < 0:
                continue
            self._lowest = min(number, self._lowest)
            self._reaches_last |= number == len(places)
            if named:
                self._matched[number - places.index(named[0])] += 1
            else:
                self._first_unmatched = self._first_unmatched if self._unmatched else (label, file, line)
                self._unmatched += 1

    def _infer_first_place(self) -> float:
        """Return the number of the first option.

        Numbers count places only where most of them must, since one mistyped cell may not change the others.
        """
        start = float(self._reaches_last)
        would_change = self._matched.total() - self._matched[start]
        if would_change and self._unmatched <= max(1, self._matched.total()):
            label, file, line = self._first_unmatched
            detail = f"{show(label)} is none of its row's options, as other numbers are of theirs"
            advice = "Correct it, or give `start` if the numbers count places"
            raise JevError("ambiguous column", f"{detail}. {advice}", file, line, self.name)
        if (self._lowest == 0) == self._reaches_last:
            raise JevError("ambiguous column", "which number is the first option? Give `start`", question=self.name)
        return start

    def _check_texts(self) -> None:
        """Refuse numbers that are options' texts, if they fit the places too although other options do not."""
        if self._starts and not any(self._matched.keys() <= {start} for start in (0, 1)):
            advice = "Give `start: 0` or `start: 1` if they count places, or else `start: text`"
            if self._has_other_options:
                detail = f"each number could be an option's text or another option's place. {advice}"
                raise JevError("ambiguous column", detail, question=self.name)
            self._warn(f"the numbers were read as options' texts, though they could be places. {advice}.")

    def _always_right(self, columns: list[str]) -> str | None:
        """Return the column that every label names, if its name would give the answer away."""
        if self.kind != "choice" or len(self._right) != 1 or self._right.total() < 2 or merely_count(columns):
            return None
        try:
            right = self._named(next(iter(self._right)), Offered(dict.fromkeys(columns, ""), list(columns)))
        except JevError:
            return None
        return right if right in columns else None

    def settle(self, categories: list[str] | None, ordered: bool) -> None:
        if self.criteria or self.renames or self.kind not in (None, "choice", "multi") or len(self.columns) > 1:
            detail = "options of a row's own make a choice or a multi, with one `column` of labels and no `criteria`"
            raise JevError("wrong setting", detail, question=self.name)
        self.kind = self.kind or "choice"
        columns = list(map(str, self.row_columns.get("criteria_columns", ())))
        if self.best and (self.best not in columns or self.kind != "choice"):
            detail = f"`best` is one of a choice's `criteria_columns`, and {show(self.best)} is not"
            raise JevError("wrong setting", detail, question=self.name)
        if self.start is None and not self.numbers_are_texts:
            if self._unmatched:
                self.start = self._infer_first_place()
            else:
                self._check_texts()
        if not self.best and len(columns) > 1 and (best := self._always_right(columns)):
            self.best = best
            self._warn(f"{show(best)} is right in every row, so the columns' names and order are kept from the model.")

    def _named(self, label: str, offered: Offered) -> str | None:
        options, places = offered
        number = number_in(label)
        if self.start is not None and number is not None:
            if number == -1:
                return None
            is_place = number.is_integer() and 0 <= number - self.start < len(places)
            if not is_place or (option := places[int(number - self.start)]) is None:
                detail = f"{show(label)} for {len(options)} options from {self.start:g}"
                raise JevError("class id names no option", detail)
            return option
        named = _options_named(label, options)
        by_letter = dict(zip(string.ascii_uppercase, places)).get(label.upper())
        is_other = by_letter and named and by_letter not in named and options[named[0]] is None
        if is_other or (len(named) > 1 and label not in options):
            raise JevError(
                "ambiguous label", f"{show(label)} could be {show(named[0])} or {show(by_letter or named[1])}"
            )
        return label if label in options else named[0] if named else by_letter or label

    def _own_nouls(
        self, row: JsonObject, offered: Offered, shares: dict[str, float] | None
    ) -> Iterator[tuple[str, JsonObject]]:
        """Yield a noul for each option, which is named by its column or else by the letter of its place."""
        asked = as_text(self.asks(row))
        is_listed = "criteria_columns" not in self.row_columns and not self.criteria
        for option, text in offered.options.items():
            name = _letter(offered.places.index(option)) if is_listed else option
            question: JsonObject = {"type": "noul", "instructions": about(asked, as_text(text or option))}
            if shares is not None:
                share = shares.get(option, 0)
                question |= {"label": bool(share)} if share in (0, 1) else {"soft": share}
            yield f"{self.name}.{name}", question

    def questions(self, row: JsonObject, labelled: bool = True) -> Iterator[tuple[str, JsonObject]]:
        offered = self._offered(row)
        options = offered.options
        if self.columns == [self.best]:
            right = [self.columns[0]] if labelled and self.best in options else None
        else:
            labels = self._row_labels(row, options) if labelled else None
            right = labels and [name for label in labels if (name := self._named(label, offered)) is not None]
        if right and (self.best or self.kind == "multi"):
            names = list(options)
            right = [names[int(position("choice", name, names))] for name in right]
        if self.kind == "multi":
            yield from self._own_nouls(row, offered, None if right is None else dict.fromkeys(right, 1))
            return
        if self.best:
            right = right and [as_text(options[right[0]])]
            options = dict.fromkeys(sorted(map(as_text, options.values())))
        gold = {"label": right[0]} if right else {}
        yield self.name, {"type": "choice", "instructions": self.asks(row), "criteria": options, **gold}


def _weight(cell: Json) -> float:
    if is_blank(cell) or is_not_available(text := label_text(cell)):
        return 0
    number = cell if isinstance(cell, int | float) else number_in(text)
    if number is None or number < 0:
        raise JevError("vote is not a count", show(cell))
    return int(number) if number == int(number) else number


class Voted(OwnOptions):
    """The options are the `criteria`, the row's own, the columns of `votes`, or else the keys of its one cell."""

    def __init__(self, name: str, spec: Json) -> None:
        super().__init__(name, spec)
        self._keys = dict[str, None]()  # those of all the objects, in the order in which they first came
        self._objects = 0
        self._with_zeros = 0
        self._have_same_keys = True
        self._have_same_order = True
        self._has_lone_key = False

    def observe(self, row: JsonObject, file: str, line: int) -> None:
        votes = self._votes(row) if self.has_own_keys and not self.has_own_options else None
        if isinstance(votes, dict) and votes and len(self._keys) <= MAX_OPTIONS:
            keys = dict.fromkeys(map(self.renamed, votes))
            self._have_same_keys &= not self._keys or keys == self._keys
            self._have_same_order &= not self._keys or list(keys) == list(self._keys)
            self._keys |= keys
            self._objects += 1
            self._with_zeros += any(number_in(label_text(cell)) == 0 for cell in votes.values())
            self._has_lone_key |= len(keys) == 1

    def _settle_keys(self) -> None:
        """Give every row all the keys as its options, where a row's own keys or their order would tell its answer.

        They stay a row's own if objects list options without votes, or if each row has new ones.
        """
        are_classes = len(self._keys) <= MAX_OPTIONS and (self._has_lone_key or len(self._keys) <= self._objects)
        if self._have_same_keys or (are_classes and 2 * self._with_zeros < self._objects):
            self.criteria = self.names = sorted(self._keys)
            if not self._have_same_keys:
                self._warn(f"the objects leave out options without votes, so each row gets all of {show(self.names)}.")

    def settle(self, categories: list[str] | None, ordered: bool) -> None:
        if self.best or (self.has_own_options and (self.criteria or self.kind in ("score", "noul"))):
            raise JevError("wrong setting", "`votes` takes `criteria` or a row's own options", question=self.name)
        self.kind = self.kind or "choice"
        if not self._have_same_order:
            self._settle_keys()
        if len(self.votes) > 1 and not (self.criteria or self.has_own_options or self.kind == "noul"):
            self.criteria = self.names = list(map(self.renamed, self.votes))
        options = list(map(str, self.row_columns.get("criteria_columns", self.names)))
        if (
            len(self.votes) > 1
            and self.kind != "noul"
            and set(named := self.options_of_columns(options)) <= set(options)
        ):
            self._classes = named

    def _votes(self, row: JsonObject) -> Json:
        """Return the row's votes, as a list or by option."""
        cells = [cell_at(row, name) for name in self.votes]
        if len(cells) == 1:
            return unpacked(cells[0])
        return dict(zip(self._classes or self.votes, cells)) if self._classes or self.kind == "noul" else cells

    def _offered_with(self, row: JsonObject, votes: Json) -> Offered:
        if self.has_own_options:
            return self._offered(row)
        names = self.names or list(map(self.renamed, votes)) if isinstance(votes, dict) else self.names
        if not names:
            raise JevError("votes without names", f"{show(votes)}; name the options, in order, with `criteria`")
        return Offered(dict(self.criteria) if isinstance(self.criteria, dict) else dict.fromkeys(names), list(names))

    def _by_option(self, votes: Json, offered: Offered) -> dict[str, float]:
        """Return the weight of each option that has any."""
        if is_blank(votes):
            return {}
        if isinstance(votes, dict):
            names = [self.option_named(key, list(offered.options)) for key in votes]
            pairs: list[tuple[str | None, Json]] = list(zip(names, votes.values()))
        elif isinstance(votes, list) and len(votes) == len(offered.places):
            pairs = list(zip(offered.places, votes))
        else:
            raise JevError("votes do not fit the options", f"{show(votes)} for {len(offered.places)} options")
        weights: dict[str, float] = {}
        for name, cell in pairs:
            if weight := _weight(cell):
                if name is None:
                    raise JevError("votes do not fit the options", f"{show(votes)} has votes for an empty place")
                weights[name] = weights.get(name, 0) + weight
        return weights

    def questions(self, row: JsonObject, labelled: bool = True) -> Iterator[tuple[str, JsonObject]]:
        votes = self._votes(row)
        if self.kind == "noul":
            if not isinstance(votes, dict) and not is_blank(votes):
                raise JevError("votes without names", f"{show(votes)}; a noul's votes are keyed yes and no")
            weights = self._by_option(votes, Offered({}, [])) if labelled else {}
            described = {"criteria": self.criteria} if self.criteria else {}
            yield self.name, {"type": "noul", "instructions": self.asks(row), **described, **_soft(weights)}
            return
        offered = self._offered_with(row, votes)
        weights = self._by_option(votes, offered) if labelled else {}
        if self.kind == "multi":
            if any(weight > 1 for weight in weights.values()) or weights.keys() - offered.options.keys():
                raise JevError("votes do not fit the options", f"{show(votes)}; with `type: multi` each is from 0 to 1")
            yield from self._own_nouls(row, offered, weights if labelled and not is_blank(votes) else None)
        elif self.kind == "score":
            if unknown := weights.keys() - set(self.names):
                raise JevError("votes do not fit the options", f"{show(sorted(unknown))} are no levels")
            by_level = {"soft": [weights.get(name, 0) for name in self.names]} if weights else {}
            yield self.name, {"type": "score", "instructions": self.asks(row), "criteria": self.criteria, **by_level}
        else:
            choice = {"type": "choice", "instructions": self.asks(row), "criteria": offered.options}
            yield self.name, choice | _soft(weights)


def _soft(weights: dict[str, float]) -> JsonObject:
    return {"soft": weights} if weights else {}
