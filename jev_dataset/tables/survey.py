"""The first pass over a question's columns, which collects what its cells look like."""

from collections import Counter

from ..errors import JevError, show
from ..records.values import MAX_OPTIONS, Json
from .cells import number_in


def _share(cell: Json) -> float | None:
    number = number_in(cell.strip()) if isinstance(cell, str) else cell if isinstance(cell, int | float) else None
    return float(number) if number is not None and 0 <= number <= 1 else None


def shares_in(cells: list[Json]) -> list[float] | None:
    """Return the numbers of a vector, each from 0 to 1, or None for any other list."""
    shares = [share for cell in cells if (share := _share(cell)) is not None]
    return shares if len(shares) == len(cells) else None


class Survey:
    """
    Attributes:
        counts, places: How often each label was seen, and the file and line where it first was.
        lengths: The lengths of the lists, as long as each holds only numbers from 0 to 1; otherwise None.
        not_ids: Some list repeats a number or has a fraction, so it cannot be a list of class ids.
        most_true: The most cells of one row that say 1 or yes.
        sum_to_one: Every list is a distribution.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, tuple[str, int]] = {}
        self.lengths: set[int] | None = set()
        self.has_lists = self.has_fractions = self.not_ids = False
        self.sum_to_one = True
        self.most_true = 0

    def add_row(self, truths: list[int | None]) -> None:
        self.most_true = max(self.most_true, truths.count(1))

    def add_list(self, items: list[Json]) -> None:
        self.has_lists = True
        if self.lengths is None or (shares := shares_in(items)) is None:
            self.lengths = None
            return
        self.lengths.add(len(shares))
        self.not_ids |= len(set(shares)) < len(shares) or any(0 < share < 1 for share in shares)
        self.sum_to_one &= abs(sum(shares) - 1) < 0.02

    def add(self, label: str, place: tuple[str, int], may_be_rating: bool) -> None:
        labels = [label]
        if label not in self.counts and (number := number_in(label)) is not None and not number.is_integer():
            self.has_fractions = True
            if may_be_rating and len(self.counts) > 64:  # of mean ratings, only the range matters
                labels = [str(int(number // 1)), str(int(number // 1) + 1)]
        for text in labels:
            self.counts[text] += 1
            self.places.setdefault(text, place)
        if len(self.counts) > MAX_OPTIONS:
            raise JevError("too many options", f"over {MAX_OPTIONS:,} different cells, such as {show(label)}")
