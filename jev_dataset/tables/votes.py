"""A question whose answer is a count or a weight for each option, which becomes its `soft`."""

from collections.abc import Iterator

from ..errors import JevError, show
from ..records.record import is_blank
from ..records.values import MAX_OPTIONS, Json, JsonObject
from .cells import cell_at, is_not_available, label_text, number_in, unpacked
from .own_options import Offered, OwnOptions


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
