"""Refuses further training that would undo what a model has learnt, or teach it to give one answer to everything."""

from collections.abc import Collection, Sequence

from jev_dataset.errors import JevError, setting, show
from jev_dataset.records.questions import Question
from jev_dataset.tables.cells import look_of

from ..encoding.identity import wording_of
from ..encoding.renames import Rename
from .data import RunData
from .recipe import Recipe

_SETS_THE_PACE = {"learning_rate", "num_train_epochs", "max_steps"}


def _present_names(question: Question, renames: Sequence[Rename]) -> dict[str, str]:
    """Return what each of a choice's former options is called now, by the look of its former name."""
    names: dict[str, str] = {}
    for rename in renames:
        if rename["question"] in (question.name, None) and rename["instructions"] == question.instructions:
            step = {old: new for old, _, new, _ in rename["options"]}
            names = {look_of(old): new for old, new in step.items()} | {
                old: step.get(new, new) for old, new in names.items()
            }
    return {old: new for old, new in names.items() if new in question.options}


def _refuse_former_names(known: Question, labels: Collection[str], renames: Sequence[Rename]) -> None:
    present = _present_names(known, renames)
    for label in sorted(set(labels) - set(known.options)):
        if new := present.get(look_of(label)):
            detail = f"the model now calls {show(label)} {show(new)}, so use that name in the data"
            raise JevError("label from before a rename", detail, question=known.name)


def _rewording(known: Question, asked: Question) -> str | None:
    """Say what differs between two forms of a question, apart from the options that only one of them has."""
    if wording_of(known) != wording_of(asked):
        return f"the model learnt it as the {known.type} {known.instructions or 'with no instructions'}"
    described = dict(zip(known.options, known.descriptions))
    for option, description in zip(asked.options, asked.descriptions):
        if described.get(option, description) != description:
            return f"the model learnt {show(option)} with {described[option] or 'no description'}"
    if known.type == "score" and known.options != asked.options:
        return f"the model learnt it with {len(known.options)} levels"
    return None


def check_continuation(recipe: Recipe, data: RunData, renames: Sequence[Rename], rehearses: bool = False) -> None:
    """Raise a `JevError` if this run's data would damage the model that it starts from.

    A head that `rehearses` learns its own earlier answers again, beside the new rows.
    """
    known = data.earlier.by_name()
    if not known:
        return
    labels = data.frequencies().labels_by_name()
    earlier_data = f"add the earlier data with {setting('source')}"
    for name, question in known.items():
        _refuse_former_names(question, labels[name], renames)
        is_one_sided = question.type == "choice" and labels[name] and labels[name].isdisjoint(question.options)
        if is_one_sided and not rehearses and not _SETS_THE_PACE & recipe.given:
            detail = f"fine-tuning on {show(sorted(labels[name]))} alone would give that to everything; {earlier_data}"
            raise JevError("only new options", detail, question=name)
    for name, question in data.new_questions.by_name().items():
        if not labels[name]:
            continue
        teaches_all = labels[name] >= set(question.options) and not rehearses
        if name in known:
            if (change := _rewording(known[name], question)) and not teaches_all:
                advice = "Restore that, or train afresh on all the data"
                raise JevError("reworded question", f"{change}, and would lose it. {advice}", question=name)
            continue
        for other in known.values():
            shares_options = not set(other.options).isdisjoint(question.options)
            if wording_of(other) == wording_of(question) and shares_options and not teaches_all:
                detail = f"the model asks this as {show(other.name)}, so use that name"
                raise JevError("question under another name", detail, question=name)
        if len(labels[name]) == 1 and not (rehearses and name in data.earlier.new_tags([name])):
            detail = f"every label is {show(min(labels[name]))}; add rows with another answer, or {earlier_data}"
            raise JevError("new question with one answer", detail, question=name)
