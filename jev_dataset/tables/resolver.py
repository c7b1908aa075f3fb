"""Works out a question's type, options and spellings from all the cells of its columns."""

import itertools
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from typing import Any, cast

from ..errors import JevError, show, warn
from ..records.questions import as_text, truth
from ..records.record import is_blank
from ..records.values import Json, JsonObject
from .cells import (
    CountCheck,
    Regions,
    Survey,
    Votes,
    bracketed,
    cell_at,
    is_dash,
    is_formula_error,
    is_not_available,
    label_text,
    look_of,
    number_in,
    unpacked,
)
from .settings import ColumnSettings

_WIDEST_SCALE = 21


def truth_in(label: str) -> int | None:
    return truth(look_of(label) if (number := number_in(label)) is None else number)


class ColumnResolver(ColumnSettings):
    """The first pass over a table fills in what the settings leave open. Show it every row, and then call `settle`."""

    names_classes = False  # the cells are class names, whatever they look like

    def __init__(self, name: str, spec: Any) -> None:
        super().__init__(name, spec)
        self._seen = Survey()
        self._sums = CountCheck()
        self._are_vectors = False
        self._classes: list[str] = []  # the option of each column, where a column is a class
        self._unoffered: set[str] = set()
        self._bracketed: dict[str, str] = {}
        self._read_as: dict[str, str | None] = {}  # labels that stand for another spelling, or for an empty cell

    def _cells(self, row: JsonObject) -> list[Json]:
        """Return each rater's cell."""
        by_column = ((cell_at(row, column), column) for column in self.columns)
        return [
            self._parts(vote, column)
            for cell, column in by_column
            for vote in (cell if isinstance(cell, Votes) else [cell])
        ]

    def _parts(self, cell: Json, column: str) -> Json:
        """Return a cell, as a list if it holds several labels."""
        if isinstance(cell, Regions) and self.kind != "multi":
            detail = f"one annotation gives {show(list(cell))} to parts of the text; `type: multi` keeps them all"
            raise JevError("regions with different labels", detail)
        if isinstance(cell, str) and cell not in self.names:
            cell = unpacked(cell)
            if isinstance(cell, str) and "," in cell:
                cell = bracketed(cell) or cell
        if isinstance(cell, dict) and list(cell) == ["choices"]:  # as Label Studio's CSV export has several
            cell = cell["choices"]
        if isinstance(cell, str) and self.separator:
            cell = list(cell.split(self.separator))
        for place, part in enumerate(cell if isinstance(cell, list) else [cell]):
            if isinstance(part, dict | list):
                keys = [str(place)] * isinstance(cell, list) + [
                    next(iter(part), "KEY") if isinstance(part, dict) else "0"
                ]
                advice = f"point to the label inside it, as in `column: {'.'.join([column, *keys])}`"
                if isinstance(part, dict) and all(isinstance(count, int | float) for count in part.values()):
                    advice += f", or give `votes: {column}` if these are counts"
                raise JevError("label is an object", f"{show(part)}; {advice}")
        return cell

    def _labels(self, cell: Json) -> list[str]:
        texts = (label_text(part) for part in (cell if isinstance(cell, list) else [cell]) if part is not None)
        bare = (self._bracketed.get(text, text) for text in texts)
        if self.renames and not self.one_hot:
            bare = (self.renamed(text) for text in bare)
        return [label for text in bare if (label := self._read_as.get(text, text))]

    def observe(self, row: JsonObject, file: str, line: int) -> None:
        try:
            if len(cells := self._cells(row)) > 1:
                self._seen.add_row([truth_in(label) for cell in cells for label in self._labels(cell)])
            if len(cells) > 1 or (cells and isinstance(cells[0], list)):
                self._sums.add(cells[0] if len(cells) == 1 and isinstance(cells[0], list) else cells, row, self.columns)
            for cell in cells:
                if is_list := isinstance(cell, list):
                    self._seen.add_list([part for part in cast(list[Json], cell) if part != ""])
                for label in self._labels(cell):
                    self._seen.add(label, (file, line), self.kind != "choice" or is_list)
        except JevError as error:
            raise error.at(file, line, self.name) from None

    def says_minus_one(self, row: JsonObject) -> bool | None:
        """Tell whether the row's label is -1, which hides the labels of a test split. None means that it is empty."""
        cells = [cell for column in self.columns if not is_blank(cell := cell_at(row, column))]
        is_level = "-1" in self.names or "-1" in self.renames or (self.start or 0) < 0
        return all(number_in(label_text(cell)) == -1 for cell in cells) and not is_level if cells else None

    def refuse_counts(self) -> None:
        """Refuse cells that may be counts of votes, unless the settings say what they are."""
        is_ticked = self._sums.highest == 1 and (self.kind == "multi" or self._seen.has_lists)
        if (total := self._sums.total()) and not (self.has_raters or self.one_hot or is_ticked):
            names = self.columns[0] if len(self.columns) == 1 else f"[{', '.join(self.columns)}]"
            advice = f"If they are counts, give `votes: {names}`; if they are labels, give `raters: true`"
            detail = f"in every row the numbers add up to {total}. {advice}"
            raise JevError("ambiguous column", detail, question=self.name)

    @cached_property
    def _has_zeros(self) -> bool:
        """Tell whether -1 means no label in a noul. In a column of only -1 and 1, it may mean "no"."""
        numbers = set(map(number_in, self._seen.counts))
        return 0 in numbers or 1 not in numbers

    def _refuse(self, cause: str, label: str, advice: str) -> JevError:
        return JevError(cause, f"{show(label)} {advice}", *self._seen.places[label], self.name)

    def _warn(self, text: str) -> None:
        warn(f"Question {show(self.name)}: {text}")

    @property
    def _given(self) -> list[str]:
        """Return the labels that were seen, apart from n/a."""
        return [label for label in self._seen.counts if not is_not_available(label)]

    def _infer(self) -> str:
        given = self._given
        texts = [label for label in given if number_in(label) is None]
        if self._seen.has_lists or self.names_classes:
            return "multi" if self._seen.has_lists else "choice"
        if isinstance(self.criteria, dict):
            return "noul" if len(self.criteria) <= 2 and None not in map(truth, self.criteria) else "choice"
        if self.criteria:
            return "score" if given and not texts else "choice"
        if not given:
            raise JevError("no labels", "give `type` and `criteria` for an empty column", question=self.name)
        if None not in map(truth_in, given):
            return "noul"
        if not texts:
            return "score"
        odd = [text for text in texts if not text.isdigit()]
        if odd and (len(odd) <= len(given) - len(texts) or all(re.fullmatch(r"\d+,\d+", text) for text in odd)):
            raise self._refuse("ambiguous column", odd[0], "is among numbers; correct it, or give `type`")
        return "choice"

    def _infer_start(self, numbers: list[float]) -> float:
        starts = [start for start in (0, 1) if start <= min(numbers) and max(numbers) <= start + len(self.names) - 1]
        if len(starts) != 1:
            cells = f"The cells run from {min(numbers):g} to {max(numbers):g}"
            detail = f"which number is {show(self.names[0])}? {cells}; give `start`"
            raise JevError("ambiguous column", detail, question=self.name)
        return starts[0]

    def _settle_scale(self) -> None:
        numbers = [number for label in self._given if (number := number_in(label)) is not None]
        if not self.criteria:
            if texts := [label for label in self._given if number_in(label) is None]:
                raise self._refuse("rating is not a number", texts[0], "needs `criteria` to list the levels in order")
            if not numbers:
                raise JevError("no labels", "give `criteria` for an empty column", question=self.name)
            low = int(min(numbers) // 1)
            high = int(-(-max(numbers) // 1))
            if high - low >= _WIDEST_SCALE:
                detail = f"numbers from {low} to {high} do not look like a rating; give `type: choice`, or `criteria`"
                raise JevError("ambiguous column", detail, question=self.name)
            self.criteria = self.names = [str(level) for level in range(low, high + 1)]
        levels = [number_in(name) for name in self.names]
        if self.start is not None or not numbers:
            return
        if levels[0] is not None and levels == [levels[0] + step for step in range(len(levels))]:
            self.start = levels[0]
        elif unnamed := [label for label in self._given if label not in self.names and not self._spelled_as(label)]:
            self.start = self._infer_start(numbers)
            if any(number in levels and levels.index(number) != number - self.start for number in numbers):
                advice = "is none of the levels, as other numbers are. Correct it, or give `start` if they count places"
                raise self._refuse("ambiguous column", unnamed[0], advice)

    def _spelled_as(self, label: str) -> str | None:
        """Return the option that is the same whole number as the label, as "1" is for "1.0"."""
        number = number_in(label)
        equal = [name for name in self.names if number is not None and number_in(name) == number == int(number)]
        return equal[0] if len(equal) == 1 else None

    def _holds_vectors(self) -> bool:
        seen = self._seen
        if not seen.lengths or seen.lengths == {0} or (self.kind == "choice" and not seen.sum_to_one):
            return False
        if not self.names and (seen.not_ids or (len(seen.lengths) == 1 and max(seen.lengths) > 1)):
            detail = "the cells are vectors of 0 and 1; name each position, in order, with `criteria`"
            raise JevError("vectors without names", detail, *next(iter(seen.places.values())), self.name)
        return seen.not_ids or (seen.lengths == {len(self.names)} and len(self.names) > 1 and self.start is None)

    def _settle_options(self) -> None:
        self._are_vectors = self._holds_vectors()
        numbers = [number for label in self._given if (number := number_in(label)) is not None]
        if not self.criteria:
            spellings = defaultdict(list)
            for label, count in self._seen.counts.items():
                if not is_formula_error(label):
                    spellings[look_of(label)].append((count, unicodedata.is_normalized("NFKC", label), label))
            commonest = (max(variants, key=lambda spelling: spelling[:2])[2] for variants in spellings.values())
            self.criteria = self.names = sorted(commonest)
            if not self.names:
                raise JevError("no labels", "give `criteria` for an empty column", question=self.name)
        elif self.start is None and not self._are_vectors and len(numbers) == len(self._given):
            ids = [number for number in numbers if number != -1]
            if numbers and all(number_in(name) is None for name in self.names):
                self.start = self._infer_start(ids) if ids else 0

    def _settle_spellings(self) -> None:
        by_look = defaultdict(list)
        counts = self._seen.counts
        for name in self.names if self.kind != "noul" else ():
            by_look[look_of(name.strip())].append(name)
        takes_text = self.kind in ("choice", "multi") and self.start is None
        for label in counts.keys() - set(self.names):
            if len(alike := by_look.get(look_of(label), [])) == 1:
                self._read_as[label] = alike[0]
            elif self.start is None and self.kind != "noul" and (equal := self._spelled_as(label)):
                self._read_as[label] = equal
            elif is_not_available(label) and (not takes_text or is_dash(label) or is_formula_error(label)):
                self._read_as[label] = None
        changed = [label for label in counts if label in self._read_as]
        if respelled := [label for label in changed if self._read_as[label]]:
            pairs = ", ".join(f"{show(label)} as {show(self._read_as[label])}" for label in respelled[:5])
            total = sum(map(counts.__getitem__, respelled))
            cause = "differ from an option only in letter case, Unicode form, a final period or .0"
            self._warn(f"{total:,} labels {cause}, and were read as that option: {pairs}.")
        if empty := [label for label in changed if not self._read_as[label]]:
            total = sum(map(counts.__getitem__, empty))
            self._warn(f"{total:,} cells say {' or '.join(map(show, empty[:5]))}, and were read as empty.")

    def _settle_brackets(self) -> None:
        """Read `[late]` as a list too, where the other cells are lists."""
        seen = self._seen
        for label in list(seen.counts) if seen.has_lists or self.kind == "multi" else ():
            if label not in self.names and (inside := bracketed(label)):
                self._bracketed[label] = inside[0]
                seen.counts[inside[0]] += seen.counts.pop(label)
                seen.places.setdefault(inside[0], seen.places[label])

    def _is_one_hot(self) -> bool:
        """Tell whether each column is a class, and not a rater: the cells are all 0 or 1, and only a multi
        has two 1s.
        """
        is_open = self.kind in ("choice", "multi") and len(self.columns) > 1
        named = {self.option_named(column, self.names) for column in self.columns}
        is_open = is_open and set(self.names) in (set(), named)
        if not is_open or self._seen.has_lists or not self._seen.counts:
            return False
        if odd := [label for label in self._given if truth_in(label) is None]:
            if {"0", "1"} <= set(self._given) and not any(map(str.isdecimal, odd)) and not self.names:
                cause = f"{show(odd[0])} is neither 0 nor 1, so the columns were read as raters"
                self._warn(f"{cause}. If each is a class, give `one_hot: true`, which names the line.")
            return False
        if self.kind == "choice" and self._seen.most_true > 1:
            self._warn(
                "some rows have several 1s, so the columns were read as raters. If each is a class, give `type: multi`."
            )
        return self.kind == "multi" or self._seen.most_true <= 1

    def _warn_of_odd_options(self) -> None:
        """Warn of options from the cells that look like mistakes."""
        if dashes := [name for name in self.names if is_dash(name) and "+" not in self.names]:
            self._warn(
                f"{show(dashes[0])} was read as an option. If it means no label, list the options in `criteria`."
            )
        for sign, name in itertools.product("#|;,+/&", self.names if not self.separator else ()):
            if len(parts := name.split(sign)) > 1 and all(part.strip() in self._seen.counts for part in parts):
                self._warn(f"{show(name)} was read as one option. If it is several, give `separator: {sign!r}`.")
                break
        by_letters = defaultdict(list)
        for name in self.names:
            by_letters[re.sub(r"[\s_.,;:!?'\"-]", "", look_of(name)) or name].append(name)
        if alike := [names for names in by_letters.values() if len(names) > 1 and number_in(names[0]) is None]:
            self._warn(f"the options {show(alike[0])} differ only in case, spaces or punctuation, and were kept apart.")

    def settle(self, categories: list[str] | None, ordered: bool) -> None:
        """Fix the type and the options, from the settings, the table's declared categories, or else the cells."""
        is_inferred = not self.criteria
        self.one_hot = self.one_hot or self._is_one_hot()
        if self.one_hot:
            self.kind = self.kind or "choice"
            self.criteria = self.criteria or list(map(self.renamed, self.columns))
            self.names = [as_text(name) for name in self.criteria]
            self._classes = self.options_of_columns(self.names)
            return
        self._settle_brackets()
        if categories and self.kind != "noul":
            categories = list(dict.fromkeys(map(self.renamed, categories)))
            self.kind = self.kind or ("multi" if self._seen.has_lists else "score" if ordered else "choice")
            self.criteria = self.criteria or categories
            self.names = self.names or categories
        is_guess = self.kind is None
        self.kind = self.kind or self._infer()
        if self.kind == "score":
            self._settle_scale()
            if is_guess and not self._seen.has_fractions and len(self.columns) == 1:
                advice = "If they are class ids, give `type: choice` and their names as `criteria`"
                self._warn(f"whole numbers were read as a score, whose levels have an order. {advice}.")
        elif self.kind != "noul":
            self._settle_options()
            if is_inferred:
                self._warn_of_odd_options()
        if unused := [old for old, new in self.renames.items() if new not in self.names and self.kind != "noul"]:
            self._warn(f"`rename` names {show(unused)}, and the classes are {show(self.names)}.")
        self._settle_spellings()

    def allow_unknown(self, add: bool) -> None:
        """Make options of the labels that are none yet, or else note them as `UNOFFERED`."""
        known = {look_of(name) for name in self.names}
        has_names = self.kind in ("choice", "multi") and self.start is None and not (self.one_hot or self._are_vectors)
        unknown = {
            look_of(label): label
            for label in reversed(self._seen.counts)
            if look_of(label) not in known and label not in self._read_as
        }
        if not has_names or not self.names or not unknown:
            return
        new = sorted(unknown.values())
        self._read_as |= {label: unknown[look_of(label)] for label in self._seen.counts if look_of(label) in unknown}
        if add:
            self.criteria = (
                self.criteria | dict.fromkeys(new) if isinstance(self.criteria, dict) else [*self.names, *new]
            )
            self.names = [*self.names, *new]
        elif self.kind == "multi":
            self._warn(f"the model does not ask about the labels {show(new)}, so they are not scored.")
        self._unoffered = set() if add else set(new)
