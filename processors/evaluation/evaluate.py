"""`evaluate`: a model, or a file of saved responses, scored against gold labels."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset
from typing_extensions import Unpack

from jev_dataset.display import Block, Grid, Line, Result, paragraph
from jev_dataset.errors import checks_keywords, pick, setting, warn
from jev_dataset.io.outputs import PathLike, staged_file
from jev_dataset.reader import Data, Purpose, Reader, rereadable

from ..artifacts.frequencies import FREQUENCIES_FILE, Frequencies, count_labels, count_own_labels
from ..backbones import OURS, Kind, find_file, kind_of
from ..inference.predict import defaults_of, path_of, paths_of
from ..inference.teacher import LocalTeacher
from ..inference.teachers import open_teacher, refuse_unused
from ..options import Hub, ModelArguments, ServerOptions, TeacherOptions
from ..predictor import Model, Predictor, split_names
from . import wording
from .calibration import warn_of_collapse
from .fitting import count_states
from .metrics import Outcomes
from .report import answer_rows, changed_rows, to_html, write_rows
from .scored import Scored
from .scoring import (
    OffTopic,
    Reordered,
    against,
    in_words,
    off_topic_answers,
    order_sensitivity,
    score_model,
    score_responses,
    score_teacher,
)
from .summary import Difference, Summary, SummaryOptions, groups_of, paired, summarise

_SHOWN = 8
_SAFE = ["macro_f1", "safe_threshold", "safe_coverage"]


@dataclass(repr=False)
class Evaluation(Result):
    """The metrics of one split. `summary` holds them all, overall and by group; docs/evaluation.md defines each."""

    title: str
    summary: Summary
    _scored: Scored
    _records: Dataset
    baseline_from: str = "the model's training data"
    reordered: Reordered | None = None
    difference: Difference | None = None
    differences: dict[str, Difference] = field(default_factory=dict)
    compared_with: str | None = None
    off_topic: OffTopic | None = None
    explainer: Predictor | None = None  # finds the evidence that the report shows

    @property
    def accuracy(self) -> float:
        return self.summary["accuracy"]

    @property
    def nll(self) -> float:
        return self.summary["nll"]

    @property
    def ece(self) -> float:
        return self.summary["ece"]

    def to_dict(self) -> dict[str, Any]:
        content = {
            **self.summary,
            "baseline_from": self.baseline_from,
            "reordered": self.reordered,
            "off_topic": self.off_topic,
        }
        if self.difference:
            by_question = {name: {**one.values, "intervals": one.intervals} for name, one in self.differences.items()}
            whole = {**self.difference.values, "intervals": self.difference.intervals}
            content["difference"] = {**whole, "by": {"question": by_question}}
        return content

    def to_pandas(self) -> pd.DataFrame:
        """Return a column for each metric, and a row for the whole and for each group, as in `.loc["question",
        "team"]`.
        """
        groups = {(by, name): group for by, named in self.summary["by"].items() for name, group in named.items()}
        rows = {("all", "all"): self.summary, **groups}
        index = pd.MultiIndex.from_tuples(rows, names=["by", "group"])
        return pd.DataFrame(list(rows.values()), index, [*self.summary["baseline"], *_SAFE])

    def answers(self) -> pd.DataFrame:
        """Return a row for each labelled question, to see where the model fails.

        A record with no `id` has its number, from 1. `probability` is that of the `prediction`, and `loss` is the NLL.
        """
        return answer_rows(self._scored, self._records)

    def _compared(self, most: int | None = None) -> Iterator[Grid]:
        if self.difference:
            yield Grid(f"Minus {self.compared_with}, paired", *wording.differences(self.difference))
        shown = self.differences
        title = "The difference by question"
        if most and len(shown) > most:
            largest = sorted(shown, key=lambda name: -abs(self.differences[name].values["accuracy"]))[:most]
            title = f"The {most} of {len(shown):,} questions that differ most"
            shown = {name: shown[name] for name in largest}
        if len(shown) > 1:
            yield Grid(title, *wording.differences_by_question(shown))

    def to_html(self, whole_page: bool = True) -> str:
        compared = list(self._compared())
        return to_html(self.title, self.summary, self._scored, self._records, compared, self.explainer, whole_page)

    def _repr_html_(self) -> str:
        return self.to_html(whole_page=False)

    def _details(self) -> Iterator[Grid]:
        """Yield only what differs from the whole, and of a long list only the weakest."""
        questions = self.summary["by"]["question"]
        sources = self.summary["by"]["source"]
        if len(questions) > 1:
            weakest = sorted(questions, key=lambda name: questions[name]["macro_f1"])[:_SHOWN]
            title = (
                f"The {_SHOWN} weakest of {len(questions):,} questions" if len(questions) > _SHOWN else "By question"
            )
            shown = {name: questions[name] for name in (weakest if len(questions) > _SHOWN else questions)}
            yield Grid(f"{title}, with their safe thresholds", *wording.by_question(shown))
        elif options := next(iter(questions.values())).get("options"):
            weakest = sorted(options, key=lambda name: options[name]["f1"])[:_SHOWN]
            title = f"The {_SHOWN} weakest of {len(options):,} options" if len(options) > _SHOWN else "By option"
            yield Grid(title, *wording.by_option({name: options[name] for name in weakest}))
        if len(sources) > 1:
            weakest = sorted(sources, key=lambda name: sources[name]["accuracy"])[:_SHOWN]
            cells = wording.beside_baseline("source", {name: sources[name] for name in weakest}, ("accuracy", "nll"))
            yield Grid("By source, weakest first (baseline in brackets)", *cells)

    def _blocks(self) -> Iterator[Block]:
        summary = self.summary
        if deployed := wording.deployed(summary):
            yield paragraph(deployed, "bold")
        yield paragraph(wording.threshold_advice(summary), "" if deployed else "bold")
        yield from map(paragraph, wording.unoffered(summary))
        if self.off_topic:
            yield paragraph(in_words(self.off_topic))
        yield Line("")
        yield Grid(f"{summary['questions']:,} questions in {summary['records']:,} records", *wording.overall(summary))
        yield from self._details()
        if (mean := summary["mean_over_sources"]) and mean["sources"] > 1:
            figures = f"accuracy {mean['accuracy']:.3f}, NLL {mean['nll']:.3f}"
            yield Line(f"The mean over the {mean['sources']:,} sources: {figures}.")
        yield from self._compared(_SHOWN)
        notes = [f"The baseline's label frequencies are from {self.baseline_from}."]
        if self.reordered and self.reordered["changed"]:
            changed = f"{self.reordered['changed']:,} of {self.reordered['questions']:,}"
            notes.append(f"Reversing the options changed {changed} answers ({self.reordered['rate']:.1%}).")
        yield paragraph(" ".join([*notes, "The JSON form and the HTML report have the rest."]))


def _frequencies(model: Model, reader: Reader, records: Dataset, hub: Hub) -> tuple[Frequencies, str]:
    place = model.scorer.place if isinstance(model, Predictor) else path_of(model) or ""
    has_files = os.path.isdir(place) if path_of(model) is None else kind_of(place, hub) in OURS
    if has_files and (stored := find_file(place, FREQUENCIES_FILE, hub)):
        return Frequencies.read(stored), "the model's training data"
    if reader.split != "train" and "train" in reader.splits:
        return count_labels([reader.load("train")["train"]]), "the train split"
    return count_own_labels(records), "the scored data itself"


def _score(
    model: Model, records: Dataset, frequencies: Frequencies, compared: bool, options: TeacherOptions
) -> tuple[Scored, Scored, Predictor | None]:
    if (path := path_of(model)) and os.path.isfile(path):
        return *score_responses(path, records, frequencies), None
    model_args = ModelArguments.of(options)
    if compared and all(kind_of(path, model_args.hub) is not Kind.LANGUAGE_MODEL for path in paths_of(model)):
        model_args = model_args.with_layout(None)  # it is for whichever of the two is an untrained language model
    teacher = open_teacher(model, model_args, pick(ServerOptions, options))
    if not isinstance(teacher, LocalTeacher):
        return *score_teacher(teacher, records, frequencies), None
    scored, baseline = score_model(teacher.predictor, records, frequencies)
    return scored.decided(teacher.predictor.policy), baseline, teacher.predictor


def _name(model: Model) -> str:
    model = split_names(model)
    if isinstance(model, Predictor):
        return model.name
    if not isinstance(model, str | os.PathLike):
        return "+".join(map(_name, model))
    return os.fspath(model) if "://" in os.fspath(model) else os.path.basename(os.path.abspath(model))


def _in_common(first: Scored, second: Scored) -> tuple[Scored, Scored]:
    """Return the questions that both answered."""
    names = np.unique(np.concatenate([first.tags["name"], second.tags["name"]]), return_inverse=True)[1]
    keys = np.concatenate([first.records, second.records]) * len(names) + names
    _, one, other = np.intersect1d(keys[: len(first)], keys[len(first) :], return_indices=True)
    if not len(one):
        raise ValueError("the two did not answer the same questions, so they cannot be paired")
    if len(one) < max(len(first), len(second)):
        warn(f"The comparison is on the {len(one):,} questions that both answered.")
    return first.select(one), second.select(other)


@checks_keywords
def evaluate(
    model: Model,
    data: Data,
    *,
    error_rate: float = 0.05,
    compare: Model | None = None,
    changes: PathLike | None = None,
    off_topic: Data | None = None,
    report: PathLike | None = None,
    resamples: int = 200,
    reorder: int = 200,
    seed: int = 0,
    split: str | None = None,
    **options: Unpack[TeacherOptions],
) -> Evaluation:
    """Score a model overall and by group, beside the label-frequency baseline, and find a threshold.

    Args:
        model: A folder, a Hub id, a `Predictor`, a file with one System One response for each record, or any teacher
            that `label` takes.
        error_rate: The share of automated answers that may be wrong.
        compare: A second model or file, for a paired interval of the difference.
        changes: With `compare`, a .csv, .xlsx, .parquet or .jsonl file for the rows whose answer differs.
        off_topic: Texts that fit none of the options, to see how many of them the model sends to review.
        report: An HTML file to write, with plots, confusion tables and the most confident mistakes.
        resamples: Bootstrap samples for the 95% intervals; 0 for none.
        reorder: Records to ask again with their options reversed.
        split: By default the only one, or test.
        options: For reading the data, and for loading the model.

    >>> found = processors.evaluate(model, "data", split="test", error_rate=0.02)
    >>> found.to_dict()["questions"], list(found.to_pandas().loc["question"].index)
    (48, ['angry', 'team', 'urgency'])
    """
    refuse_unused([model, compare] if compare else [model], options)
    data = rereadable(data)
    settings = SummaryOptions(error_rate, resamples, seed)
    model_defaults = [defaults_of(scored_model, Hub.of(options)) for scored_model in (model, compare) if scored_model]
    defaults = next((each for each in model_defaults if each.questions or each.table), model_defaults[0])
    reader = Reader.of(data, split, options, Purpose(defaults, unknown_labels="note"))
    if changes and not compare:
        raise ValueError(f"{setting('changes')} needs {setting('compare')}")
    for output in filter(None, (report, changes)):
        reader.protect(
            output,
            *paths_of(model),
            *paths_of(compare),
            off_topic if isinstance(off_topic, str | os.PathLike) else None,
        )
    records = theirs = reader.stored(name := reader.choose("test"))
    if compare and model_defaults[1].table and model_defaults[1] != defaults:  # each reads a table as it was trained to
        second = Reader.of(data, name, options, reader.purpose._replace(defaults=model_defaults[1]))
        if len(theirs := second.stored(name)) != len(records):
            raise ValueError("the two models skip different rows, so they cannot be paired")
    frequencies, origin = _frequencies(model, reader, records, Hub.of(options))
    with reader.locating():
        scored, baseline, predictor = _score(model, records, frequencies, bool(compare), options)
        other = _score(compare, theirs, frequencies, True, options)[0] if compare else None
    if predictor:
        is_seen = scored.tags["is_seen"] = predictor.trained_on.holds(scored.tags["copy"])
        if is_seen.any():
            count = count_states(scored, is_seen)
            warn(f"The model was trained on {count}, so the figures are too good. No safe threshold rests on them.")
        settings = replace(settings, stored_rate=predictor.policy.error_rate)
    part = f"the {reader.split} split of " * (len(reader.splits) > 1 or reader.split != "train")
    evaluation = Evaluation(
        f"{_name(model)} on {part}{_name(reader.name)}", summarise(scored, baseline, settings), scored, records
    )
    evaluation.baseline_from = origin
    evaluation.explainer = predictor if predictor and predictor.scorer.can_explain else None
    if predictor and reorder > 0:
        evaluation.reordered = order_sensitivity(predictor, records, reorder, seed)
    if off_topic is not None:
        if predictor is None:
            raise ValueError(f"{setting('off_topic')} needs a model, and not a server or saved responses")
        evaluation.off_topic = against(
            predictor.policy, scored, off_topic_answers(predictor, off_topic, "test", options)
        )
    if compare and other:
        both = _in_common(scored, other)

        def difference(at: np.ndarray) -> Difference:
            one, two = (answers.select(at) for answers in both)
            return paired(Outcomes(one), Outcomes(two), one.records, error_rate, resamples, seed)

        evaluation.difference = difference(np.arange(len(both[0])))
        evaluation.differences = {name: difference(at) for name, at in groups_of(both[0].tags["question"]).items()}
        evaluation.compared_with = _name(compare)
        if changes:
            write_rows(changes, changed_rows(*both, records))
    warn_of_collapse(scored, baseline, predictor)
    if report:
        with staged_file(report) as path:
            path.write_text(evaluation.to_html(), encoding="utf-8")
    return evaluation
