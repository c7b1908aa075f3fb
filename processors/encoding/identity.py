"""When two questions are the same. There are four answers, and each differs from the others for a reason.

wording_of      its type and instructions, since a model that has learnt those has no bias on new options
question_key    those with its options in any order, under any name: what a threshold was measured on
as_asked        all but its labels, in their order: what a cache may reuse. A row stores its `asked_digest`
token_keys      its tokens, which are all that `Trainer` passes on
"""

from collections.abc import Hashable, Iterable

import numpy as np
import xxhash

from jev_dataset.errors import show, warn
from jev_dataset.io.outputs import digest_of
from jev_dataset.records.questions import Question
from jev_dataset.records.values import dumps, encode, loads

from .spans import Spans, keys_of, splitmix

MARK = b"\xff"  # no UTF-8 text holds it
DIGEST_BYTES = 8
Wording = tuple[str, str]  # a question's type, and its instructions as JSON text


def wording_of(question: Question) -> Wording:
    return question.type, question.instructions or '""'


def question_key(question: Question) -> str:
    options = sorted(zip(question.options, question.descriptions))
    return digest_of([encode([*wording_of(question), options])])[:16]


def as_asked(questions: list[Question]) -> str:
    return dumps([question[:5] for question in questions])


def from_asked(asked: str) -> list[Question]:
    return [Question._make([*fields, None, None, None, None]) for fields in loads(asked)]


def unspelled(spelled: bytes) -> Question:
    """Return the question that `Columns.spelled_questions` wrote."""
    name, kind, instructions, *texts = (part.decode() for part in spelled.split(MARK))
    count = len(texts) // 2
    descriptions = [text or None for text in texts[count:]]
    return Question(name, kind, instructions or None, texts[:count], descriptions, None, None, None, None)


def asked_digest(spelled: bytes) -> bytes:
    """Return what stands for a spelled question in a row: four bytes for its wording, and four for all of it."""
    if len(spelled) == DIGEST_BYTES:  # no spelled question is as short
        return spelled
    _, kind, instructions, _ = spelled.split(MARK, 3)
    return xxhash.xxh32_digest(kind + (instructions or b'""')) + xxhash.xxh32_digest(spelled)


def token_keys(ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash of each question's tokens, and one with its state's too. Equal ones of those get equal logits."""
    if not len(kinds):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    starts = spans.records[np.searchsorted(spans.records, spans.questions, "right") - 1]
    asking, first, state_of = np.unique(starts, return_index=True, return_inverse=True)
    states = splitmix(keys_of(ids, asking, spans.questions[first] - asking))
    questions = keys_of(ids, spans.questions, spans.decides - spans.questions) + kinds.astype(np.uint64)
    return questions.view(np.int64), splitmix(states[state_of] + questions).view(np.int64)


def warn_of_twins(names: Iterable[str], keys: Iterable[Hashable]) -> None:
    first: dict[Hashable, str] = {}
    if twins := [(first[key], name) for name, key in zip(names, keys) if first.setdefault(key, name) != name]:
        warn(
            f"The questions {show(twins[0][0])} and {show(twins[0][1])} have the same instructions and options. "
            "A model never reads a question's name, so they are one question to it. Word each differently."
        )
