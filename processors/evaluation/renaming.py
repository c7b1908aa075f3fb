"""`rename`: gives a model's options new names, or merges them, with no training."""

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from typing_extensions import Unpack

from jev_dataset.display import Block, Result, paragraph
from jev_dataset.errors import checks_keywords, show
from jev_dataset.io.outputs import PathLike, staged_folder
from jev_dataset.records.questions import Question, bare_question
from jev_dataset.tables.asking import DefaultQuestions
from jev_dataset.tables.settings import TextLoader

from ..artifacts.frequencies import FREQUENCIES_FILE, Frequencies
from ..artifacts.policy import Policy
from ..encoding.columns import Rename
from ..encoding.identity import question_key
from ..encoding.spans import CHOICE
from ..options import ModelArguments, ModelOptions
from ..predictor import Model, Predictor

Names = Mapping[str, Mapping[str, str]]


@dataclass(repr=False)
class Renamed(Result):
    """`options` are those of each changed question. `dropped` names the questions that lost their threshold."""

    output: str
    options: dict[str, list[str]]
    dropped: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _blocks(self) -> Iterator[Block]:
        yield paragraph(f"Wrote {self.output}, with new options for {show(list(self.options))}.")
        if self.dropped:
            why = "a merged option is surer than its parts, and those answers were never measured"
            yield paragraph(f"The threshold of {show(self.dropped)} is gone, since {why}. Calibrate the model again.")


def _read(names: Names | PathLike) -> Names:
    if not isinstance(names, Mapping):
        text = Path(names).read_text("utf-8-sig") if os.path.isfile(names) else os.fspath(names)
        try:
            names = yaml.load(text, TextLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"the new names are broken YAML: {' '.join(str(error).split())}") from None
    groups = list(names.values()) if isinstance(names, Mapping) else []
    if not groups or not all(
        isinstance(new_names, Mapping) and all(isinstance(new, str) and new for new in new_names.values())
        for new_names in groups
    ):
        raise ValueError(f"give the new names as {{question: {{old: new}}}}, or a file of that, and not {show(names)}")
    return dict(names)


def _renamed(
    question: Question, names: Mapping[str, str]
) -> tuple[Question, list[tuple[str, str | None, str, str | None]]]:
    """Return a question under its new names, and what became of each option.

    A merged option has the place of its first part, and the description of the part whose name it keeps.
    """
    if question.type != "choice":
        raise ValueError(f"only a choice's options can be renamed, and {show(question.name)} is a {question.type}")
    if unknown := [name for name in names if name not in question.options]:
        raise ValueError(
            f"{show(unknown[0])} is no option of {show(question.name)}, which has {show(question.options)}"
        )
    old = dict(zip(question.options, question.descriptions))
    new = dict[str, str | None]()
    for name, text in old.items():
        new.setdefault(names.get(name, name), text)
    new |= {name: text for name, text in old.items() if names.get(name, name) == name}
    options = [(name, text, names.get(name, name), new[names.get(name, name)]) for name, text in old.items()]
    return question._replace(options=list(new), descriptions=list(new.values())), options


def _moved(policy: Policy, before: Question, after: Question, names: Mapping[str, str], has_twin: bool) -> Policy:
    """Let a question's measurements go with it, though no threshold survives a merge. A twin keeps them too."""
    old = question_key(before)
    new = question_key(after)
    is_merge = len(after.options) < len(before.options)
    measurements = {key: by_cut for key, by_cut in policy.measurements.items() if key != old or has_twin}
    for cut, measured in policy.measurements.get(old, {}).items():
        moved = replace(measured, threshold=None, coverage=0.0, needed=None) if is_merge else measured
        measurements[new] = {**measurements.get(new, {}), cut: replace(moved, name=after.name)}
    traffic = policy.traffic
    if traffic and old in traffic.questions:
        questions = {key: answers for key, answers in traffic.questions.items() if key != old or has_twin}
        answers = traffic.questions[old].renamed(names)
        questions[new] = replace(answers, reviewed=answers.options.total()) if is_merge else answers
        traffic = replace(traffic, questions=questions)
    return replace(policy, measurements=measurements, traffic=traffic)


def _with_question(defaults: DefaultQuestions, before: Question, after: Question) -> DefaultQuestions:
    asked = bare_question(after)
    table = defaults.table
    if (
        table
        and isinstance(table.questions, Mapping)
        and isinstance(settings := table.questions.get(after.name), Mapping)
    ):
        if len(after.options) < len(before.options):  # class ids, and a column for each class, no longer fit
            settings = {
                "type": "choice",
                "instructions": settings["instructions"],
                **({} if settings.get("one_hot") else {"columns": settings["columns"]}),
            }
        table = replace(table, questions={**table.questions, after.name: {**settings, "criteria": asked["criteria"]}})
    return DefaultQuestions({**(defaults.questions or {}), after.name: asked}, table)


@checks_keywords
def rename(model: Model, names: Names | PathLike, output: PathLike, **options: Unpack[ModelOptions]) -> Renamed:
    """Save a copy of a model in which options have new names. Options that get the same name are merged.

    Probabilities stay exactly as they were, and a merged option gets their sum. A question keeps its threshold unless
    some of its options were merged.

    Args:
        names: For each question, old name → new name. It may also be YAML text, or a file of that.
        output: A new or empty folder.
        options: For loading the model.

    >>> processors.rename(model, {"team": {"account": "login", "software": "login"}}, "renamed").options
    {'team': ['billing', 'shipping', 'login']}
    """
    names = _read(names)
    result = Renamed(os.fspath(output), {}, [])
    with staged_folder(output) as folder:
        original = Predictor.open(model, ModelArguments.of(options))
        if original.policy.offsets:
            raise ValueError("a model that was trained with class weights cannot be renamed; rename its data's labels")
        predictor = original.copy()
        policy = original.policy
        defaults = original.question_set.defaults
        questions = original.question_set.by_name()
        renames = list(original.processor.renames)
        for name, new_names in names.items():
            if name not in questions:
                raise ValueError(f"the model has no question {show(name)}; it has {show(list(questions))}")
            before = questions[name]
            (after, changes) = _renamed(questions[name], new_names)
            temperature = float(policy.temperature_of(np.array([CHOICE]), [question_key(before)])[0])
            others = {question_key(question): other for other, question in questions.items() if other != name}
            if question_key(after) in others:
                twin = show(others[question_key(after)])
                raise ValueError(f"with these names, {show(name)} would be the same question as {twin}")
            questions[name] = after
            renames.append(
                Rename(
                    question=name,
                    other_questions=[other for other in questions if other != name],
                    instructions=before.instructions,
                    options=changes,
                    temperature=temperature,
                )
            )
            had = (policy.thresholds or {"questions": {}})["questions"].get(name)
            policy = _moved(policy, before, after, new_names, has_twin=question_key(before) in others)
            defaults = _with_question(defaults, before, after)
            result.options[name] = after.options
            result.dropped += [name] * (had is not None and len(after.options) < len(before.options))
            if text := predictor.documents.get(FREQUENCIES_FILE):
                frequencies = Frequencies.from_json(text)
                frequencies.rename(before, after, new_names)
                predictor.documents = {**predictor.documents, FREQUENCIES_FILE: frequencies.to_json()}
        processor = copy.copy(original.processor)
        processor.renames = renames
        predictor.scorer = processor.method.scorer_class()(original.model, processor, None)
        predictor.question_set = replace(original.question_set, defaults=defaults)
        predictor.policy = policy
        predictor.save_pretrained(folder)
    return result
