"""What `mix` changes in the records that it keeps: their source's name, their wordings, and derived nouls."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import JevError, show
from ..records.labels import NOUL_OPTIONS, as_text
from ..records.questions import Question, weight_of
from ..records.record import digest, state_digest
from ..records.schema import QUESTION_TYPE, SCHEMA
from ..records.values import MAX_QUESTIONS, JsonObject, dumps, loads
from ..tables.cells import ABSENT, cell_at, label_text, look_of
from ..tables.columns import PLACEHOLDER


def _with_column(rows: pa.Table, name: str, values: Any) -> pa.Table:
    return rows.set_column(SCHEMA.names.index(name), SCHEMA.field(name), values)


def _flat(rows: pa.Table) -> tuple[Any, np.ndarray]:
    """Return all the records' questions, and each one's record."""
    asked = rows["questions"].combine_chunks()
    return pc.list_flatten(asked), pc.list_parent_indices(asked).to_numpy()


def _with_questions(rows: pa.Table, questions: Any, owners: np.ndarray) -> pa.Table:
    offsets = pa.array(np.searchsorted(owners, np.arange(len(rows) + 1)), pa.int32())
    return _with_column(rows, "questions", pa.ListArray.from_arrays(offsets, questions))


def named(rows: pa.Table, name: str, replace: bool) -> pa.Table:
    """Give `name` as their source to the records that have none, or to all. Another one stays as `original_source`."""
    if not replace and not rows["source"].null_count:
        return rows
    sources = rows["source"].to_pylist()
    extras = rows["extra"].to_pylist()
    added = f',"source":{dumps(name)}}}'
    for row, (source, extra) in enumerate(zip(sources, extras)):
        if source is None and '"source"' not in (extra or ""):
            extras[row] = (extra or '{"state":null,"questions":null}')[:-1] + added
        elif source is None or (replace and source != name):
            fields = loads(extra or '{"state":null,"questions":null}')
            earlier = {} if source is None else {"original_source": fields.get("original_source", source)}
            extras[row] = dumps({**fields, "source": name, **earlier})
    shown = [name if replace or source is None else source for source in sources]
    rows = _with_column(rows, "source", pa.array(shown, pa.string()))
    return _with_column(rows, "extra", pa.array(extras, pa.string()))


def _filled(wording: str, fields: JsonObject) -> str:
    """Return a wording with the field that each pair of braces names. Braces around anything but a name stay."""

    def fill(match: re.Match[str]) -> str:
        value = cell_at(fields, match[1], ABSENT)
        if value is ABSENT and match[1].partition(".")[0].isidentifier():
            detail = f"`wordings` has {show(match[0])}, which is a label or none of the fields {show(list(fields))}"
            raise JevError("wrong setting", detail)
        return match[0] if value is ABSENT else "" if value is None else label_text(value)

    return PLACEHOLDER.sub(fill, wording)


def reworded(rows: pa.Table, wordings: Mapping[str, Sequence[str]], seed: int) -> pa.Table:
    """Give each question that has wordings one of them. The state draws it, so that repeats stay repeats."""
    if not wordings:
        return rows
    questions, owners = _flat(rows)
    instructions = questions.field("instructions").to_pylist()
    states: list[Any] = rows["state"].to_pylist()
    extras = rows["extra"].to_pylist()
    for place, (name, row) in enumerate(zip(questions.field("name").to_pylist(), owners.tolist())):
        if texts := wordings.get(name):
            text = texts[digest(f"{seed} {state_digest(states[row])}".encode()) % len(texts)]
            if isinstance(text, str) and "{" in text:
                state = loads(states[row])
                fields = (state if isinstance(state, dict) else {}) | loads(extras[row] or "{}")
                text = _filled(text, fields | {"state": state, "instructions": loads(instructions[place] or "null")})
            instructions[place] = dumps(text)
    fields = {part.name: questions.field(part.name) for part in QUESTION_TYPE}
    fields["instructions"] = pa.array(instructions, pa.string())
    return _with_questions(rows, pa.StructArray.from_arrays(list(fields.values()), fields=list(QUESTION_TYPE)), owners)


def _noul_of(choice: Question, name: str, is_true: bool, draw: float) -> Question:
    """Return a yes/no question about the choice's right option, or about the one of its others that `draw` picks.

    Options that have the same text are one answer.
    """
    described = [loads(description or "null") for description in choice.descriptions]
    texts = [option if text in (None, "") else as_text(text) for option, text in zip(choice.options, described)]
    answers = defaultdict(list)
    for option, text in enumerate(texts):
        answers[look_of(text)].append(option)
    right = answers.pop(look_of(texts[choice.right_option or 0]))
    options = right if is_true or not answers else list(answers.values())[int(draw * len(answers))]
    names = [choice.options[option] for option in options]
    shown = " or ".join(names) + (f": {texts[options[0]]}" if texts[options[0]] not in names else "")
    asked = as_text(loads(choice.instructions or "null") or "")
    instructions = dumps(f'{asked} Is the answer "{shown}"?'.lstrip())
    extra = None
    if weight_of(choice.extra) != 1:
        gold = "label" if choice.soft is None else "soft"
        extra = dumps({"type": None, "instructions": None, gold: None, "weight": loads(choice.extra or "")["weight"]})
    noul = Question(name, "noul", instructions, NOUL_OPTIONS, [None, None], int(options is right), None, None, extra)
    if choice.soft is None:
        return noul
    share = min(1, sum(choice.soft[option] for option in options) / sum(choice.soft))
    return noul._replace(label=None, soft=[1 - share, share])


def with_nouls(rows: pa.Table, share: float, random: np.random.Generator) -> pa.Table:
    """Add a noul for that share of the labelled choices. It asks about one option, which is right half the time."""
    if not share:
        return rows
    questions, owners = _flat(rows)
    is_labelled = pc.or_(questions.field("label").is_valid(), questions.field("soft").is_valid())
    is_open = np.asarray(pc.and_(pc.equal(questions.field("type"), pa.scalar("choice")), is_labelled))
    is_open = is_open & (pc.list_value_length(questions.field("options")).to_numpy() > 1)
    is_open &= np.bincount(owners)[owners] <= MAX_QUESTIONS // 2
    chosen = np.flatnonzero(is_open & (random.random(len(owners)) < share))
    taken = set(questions.field("name").unique().to_pylist())
    picked = questions.take(chosen)
    choices = map(Question, *(picked.field(name).to_pylist() for name in Question._fields))
    nouls = []
    for choice, (truth, draw) in zip(choices, random.random((len(chosen), 2)).tolist()):
        name = f"{choice.name}.noul"
        while name in taken:
            name += "_"
        nouls.append(_noul_of(choice, name, truth < 0.5, draw))
    owners = np.concatenate([owners, owners[chosen]])
    order = np.argsort(owners, kind="stable")
    joined = pa.concat_arrays([questions, pa.array(nouls, QUESTION_TYPE)])
    return _with_questions(rows, joined.take(order), owners[order])
