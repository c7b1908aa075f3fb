"""Every spelling of a label or a distribution, resolved against a question's options."""

import math
from collections import defaultdict
from functools import cached_property
from typing import TypeGuard

from ..errors import JevError, show
from .values import Json, JsonObject, dumps

NOUL_OPTIONS = ["false", "true"]
_TRUTH = {"false": 0, "no": 0, "0": 0, "true": 1, "yes": 1, "1": 1}


def truth(value: Json) -> int | None:
    """Return 0 or 1 for a spelling of no or yes, else None."""
    if isinstance(value, str):
        return _TRUTH.get(value.strip().lower())
    return int(value) if isinstance(value, int | float) and value in (0, 1) else None


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else dumps(value)


class _Indexed(list[str]):
    """Names that are looked up many times."""

    @cached_property
    def by_folded(self) -> dict[str, list[int]]:
        by_folded = defaultdict(list)
        for index, name in enumerate(self):
            by_folded[name.strip().casefold()].append(index)
        return by_folded


def _matches(text: str, names: list[str]) -> list[int]:
    folded = text.strip().casefold()
    if isinstance(names, _Indexed):
        alike = names.by_folded.get(folded, [])
        return [index for index in alike if names[index] == text] or alike
    exact = [index for index, name in enumerate(names) if name == text]
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() == folded]


def _choice(value: Json, names: list[str], field: str) -> int:
    matches = [] if isinstance(value, dict | list) else _matches(as_text(value), names)
    if len(matches) > 1:
        raise JevError(f"ambiguous {field}", f"{show(value)} matches {show([names[index] for index in matches])}")
    if not matches:
        raise JevError(f"{field} names no option", f"{show(value)} is not one of {show(names)}")
    return matches[0]


def _number(text: str) -> float | None:
    try:
        return float(text) if text.isascii() and "_" not in text else None
    except ValueError:
        return None


def _is_number(value: Json) -> TypeGuard[float]:
    return type(value) in (int, float)  # and so not a boolean


def _score(value: Json, levels: list[str], field: str) -> float:
    number = value if _is_number(value) else _number(value) if isinstance(value, str) else None
    if number is not None and not 0 <= number <= len(levels) - 1:
        number = None
    named = _matches(value, levels) if isinstance(value, str) else []
    if len(named) > 1 or (named and number is not None and number != named[0]):
        other = named[1] if len(named) > 1 else f"{number:g}"
        raise JevError(
            f"ambiguous {field}", f"{show(value)} could be level {named[0]} or {other}; write the index as a number"
        )
    if named:
        return named[0]
    if number is None:
        detail = f"{show(value)} is neither an index from 0 to {len(levels) - 1} nor one of {show(levels)}"
        raise JevError(f"{field} names no level", detail)
    return number


def position(kind: str, value: Json, options: list[str], field: str = "label") -> float:
    """Return the index that a label names.

    Only a score's can be fractional. A score's `options` are its levels as text.
    """
    if kind == "choice":
        return _choice(value, options, field)
    if kind == "score":
        return _score(value, options, field)
    index = truth(value)
    if index is None:
        raise JevError(f"{field} is not yes or no", f"{show(value)}; a probability belongs in 'soft'")
    return index


def spread(index: float, count: int) -> list[float]:
    """Return the distribution whose mean is `index`, on the one or two nearest levels."""
    low = math.floor(index)
    weights = [0.0] * count
    weights[low] = 1.0 - (index - low)
    if index > low:
        weights[low + 1] = index - low
    return weights


def _weight(value: Json, field: str) -> float:
    if not _is_number(value):
        raise JevError(f"{field} holds something that is not a number", show(value))
    if value < 0:
        raise JevError(f"{field} is negative", show(value))
    if not value < 1e300:  # so that 4,096 of them still have a finite sum
        raise JevError(f"{field} is not finite", show(value))
    return float(value)


def _by_key(kind: str, value: JsonObject, options: list[str], field: str) -> list[float]:
    exact = {str(index) if kind == "score" else name: index for index, name in enumerate(options)}
    weights: dict[int, float] = {}
    options = _Indexed(options)
    for key, weight in value.items():
        index = exact[key] if key in exact else position(kind, key, options, f"{field} key")
        if index != int(index):
            raise JevError(f"{field} key names no level", show(key))
        if int(index) in weights:
            raise JevError(f"{field} names an option twice", show(key))
        weights[int(index)] = _weight(weight, field)
    return [weights.get(index, 0.0) for index in range(len(options))]


def distribution(kind: str, value: Json, options: list[str], field: str) -> list[float]:
    """Return one weight an option, in option order.

    Only a noul's are normalised, since its canonical form is P(true).
    """
    if isinstance(value, dict):
        weights = _by_key(kind, value, options, field)
    elif kind == "noul":
        if isinstance(value, list | tuple):
            raise JevError(f"ambiguous {field}", f"{show(value)}: tools order a noul's options both ways; give P(true)")
        if (true := _weight(value, field)) > 1:
            raise JevError(f"{field} is above 1", f"{show(value)} is not a probability")
        return [1.0 - true, true]
    elif not isinstance(value, list | tuple):
        raise JevError(f"{field} is not a list or an object", show(value))
    elif len(value) != len(options):
        raise JevError(f"{field} has the wrong length", f"{show(value)} for {len(options)} options")
    else:
        weights = [_weight(weight, field) for weight in value]
    total = sum(weights)
    if not total:
        raise JevError(f"{field} is all zero", show(value))
    if kind == "noul":
        true = weights[1] if abs(total - 1) < 1e-15 else weights[1] / total
        return [1.0 - true, true]
    return weights
