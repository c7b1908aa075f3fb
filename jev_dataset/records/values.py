"""Exact JSON in and out, and the limits on a record."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import TypeAlias

import msgspec
import numpy as np

from ..errors import JevError, show

Json: TypeAlias = str | int | float | bool | None | Sequence["Json"] | Mapping[str, "Json"]
JsonObject: TypeAlias = dict[str, Json]

MAX_RECORD_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_QUESTIONS = 4096
MAX_OPTIONS = 4096


def _builtin(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, str):
        return "".join(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


encode = msgspec.json.Encoder(enc_hook=_builtin).encode
loads = msgspec.json.Decoder().decode


def dumps(value: Json) -> str:
    return encode(value).decode()


def too_large() -> JevError:
    return JevError("record too large", f"the limit is {MAX_RECORD_BYTES >> 20} MiB")


def too_deep() -> JevError:
    return JevError("nesting too deep", f"the limit is {MAX_DEPTH} levels")


def is_rounded(number: str) -> bool:
    """Tell whether a 64-bit float would not give this number back, when printed to as many digits."""
    try:
        written = Decimal(number)
        value = float(number)
    except InvalidOperation:  # an exponent of twenty digits
        return True
    return Decimal(repr(value)) != written != Decimal(f"{value:.{len(written.as_tuple().digits) - 1}e}")


def rounding(number: str) -> str:
    return f"{show(number)} does not fit a 64-bit float, and is read as {float(number)!r}; quote it to keep it"


class _Rounded(Exception):
    pass


class _Floats(dict[str, float]):
    """The decoder looks each number up here, so a common one costs no Python call."""

    def __missing__(self, number: str) -> float:
        value = float(number)
        if (not value or abs(value) < 1e-300 or len(number) > 15) and repr(value) != number and is_rounded(number):
            raise _Rounded
        if math.isinf(value):
            raise _Rounded
        if len(self) < 4096 and len(number) < 32:
            self[number] = value
        return value


_exact_loads = msgspec.json.Decoder(float_hook=_Floats().__getitem__).decode


def parse_exactly(text: str) -> tuple[Json, tuple[str, ...]]:
    """Parse as `parse_json` does, and also return the first few numbers that had to be rounded."""
    try:
        return _exact_loads(text), ()
    except (_Rounded, ValueError, RecursionError):
        value = parse_json(text)
        numbers = list[str]()
    msgspec.json.Decoder(float_hook=numbers.append).decode(text)
    return value, tuple(itertools.islice(filter(is_rounded, numbers), 10))


def parse_json(text: str) -> Json:
    """Parse one JSON value. An error's `line` counts from the start of `text`."""
    try:
        return loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as refusal:
        raise _explain(text, refusal) from None


def is_unfinished(text: str) -> bool:
    """Tell whether `text` is the start of a JSON value that goes on."""
    try:
        msgspec.json.decode(text.encode(errors="replace"), type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def repeated_keys(text: str, value: Json) -> tuple[str, ...]:
    """Return the keys that `text` gives twice in one object.

    Parsing loses the first, and with it at least one colon.
    """
    if text.count(":") == encode(value).count(b":") and "\\u003" not in text:
        return ()
    repeated: list[str] = []

    def note(pairs: list[tuple[str, Json]]) -> None:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)

    json.loads(text, object_pairs_hook=note, parse_int=str)
    return tuple(repeated)


def _explain(text: str, refusal: ValueError) -> JevError:
    """Return the error for a text that is not JSON. msgspec only says that it refuses a text.

    The standard parser gets far enough to say where and why.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        byte = f"0x{ord(text[error.start]) & 0xFF:02X} after {show(text[max(0, error.start - 20) : error.start])}"
        return JevError("bytes that are not UTF-8", f"{byte}; save the file as UTF-8")
    try:
        check_record(json.loads(text))
    except JevError as error:
        return error
    except RecursionError:
        return too_deep()
    except json.JSONDecodeError as error:
        return broken_json(error)
    except ValueError:  # an integer of thousands of digits
        pass
    return JevError("broken JSON", str(refusal))


def broken_json(error: json.JSONDecodeError) -> JevError:
    near = show(error.doc[max(0, error.pos - 30) : error.pos + 30].strip())
    return JevError("broken JSON", f"{error.msg.removesuffix(' at')} at column {error.colno}, near {near}")


def check_value(value: Json, depth: int = 1, field: str = "") -> None:
    """Refuse what JSON cannot hold exactly. `depth` is the value's own level of nesting."""
    where = f" in {show(field)}" if field else ""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise JevError("text that is not valid Unicode", show(value) + where) from None
    elif isinstance(value, dict | list | tuple):
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(value, dict):
            for key, item in value.items():
                if not isinstance(key, str):
                    raise JevError("key that is not text", show(key) + where)
                check_value(key, depth, field)
                check_value(item, depth + 1, field or key)
        else:
            for item in value:
                check_value(item, depth + 1, field)
    elif type(value) is float:
        if not math.isfinite(value):
            raise JevError("number that is not finite", f"{value}{where}; JSON has no NaN or Infinity")
    elif isinstance(value, np.number | np.bool_ | np.ndarray):
        check_value(value.tolist(), depth, field)
    elif value is not None and not isinstance(value, int):
        raise JevError("value that is not JSON", f"{show(value)} ({type(value).__name__}){where}")


def check_record(value: Json) -> None:
    """Do `check_value` for a whole record, and name the question where there is one."""
    if isinstance(value, dict) and isinstance(questions := value.get("questions"), dict):
        for name, question in questions.items():
            try:
                check_value(name)
                check_value(question, 3)
            except JevError as error:
                raise error.at(question=str(name)) from None
        value = {
            **value,
            "questions": list(questions) if all(isinstance(name, str) for name in questions) else questions,
        }
    check_value(value)


def checked_dumps(value: Json, depth: int) -> str:
    """Return JSON text of a parsed value that stands at level `depth`, which only its nesting can make illegal."""
    try:
        text = dumps(value)
    except RecursionError:
        raise too_deep() from None
    if not isinstance(value, str) and text.count("{") + text.count("[") > MAX_DEPTH - depth:
        check_value(value, depth)
    return text
