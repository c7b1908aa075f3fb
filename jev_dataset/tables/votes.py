"""A question whose answer is a count or a weight for each option, which becomes its `soft`."""

from collections.abc import Iterator

from ..errors import JevError, show
from ..records.record import is_blank
from ..records.values import Json, JsonObject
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

    def observe(self, row: JsonObject, file: str, line: int) -> None:
        """There is nothing to learn from the cells."""

    def settle(self, categories: list[str] | None, ordered: bool) -> None:
        if self.best or (self.has_own_options and (self.criteria or self.kind in ("score", "noul"))):
            raise JevError("wrong setting", "`votes` takes `criteria` or a row's own options", question=self.name)
        self.kind = self.kind or "choice"
        if len(self.votes) > 1 and not (self.criteria or self.has_own_options or self.kind == "noul"):
            self.criteria = self.names = list(map(self.renamed, self.votes))

    def _votes(self, row: JsonObject) -> Json:
        """Return the row's votes, as a list or by option. Columns count by name only where the options have theirs."""
        if len(self.votes) == 1:
            return unpacked(cell_at(row, self.votes[0]))
        by_column = {name: cell_at(row, name) for name in self.votes}
        is_named = self.kind == "noul" or set(map(self.renamed, self.votes)) == set(self.names)
        return by_column if is_named else list(by_column.values())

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
            pairs: list[tuple[str | None, Json]] = [(self.renamed(key), cell) for key, cell in votes.items()]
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
