"""`evaluate`: a model, or a file of saved responses, scored against gold labels."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
from datasets import Dataset

from jev_dataset.display.results import Block, Line, Result, Table
from jev_dataset.io.outputs import PathLike, staged_file
from jev_dataset.loading import Data, Reader

from ..backbones.files import find_file
from ..encoding.frequencies import FREQUENCIES_FILE, Frequencies, count_labels, read_frequencies
from ..inference.predictor import Model, Predictor, open_model, path_of
from . import wording
from .bootstrap import Difference, paired
from .calibration import warn_of_collapse
from .metrics import METRICS, Outcomes
from .report import to_html
from .scored import Scored
from .scoring import Reordered, order_sensitivity, score_model, score_responses
from .summary import Summary, SummaryOptions, summarise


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
    compared_with: str | None = None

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
        found = {**self.summary, "baseline_from": self.baseline_from, "reordered": self.reordered}
        if self.difference:
            found["difference"] = {**self.difference.values, "intervals": self.difference.intervals}
        return found

    def to_pandas(self) -> pd.DataFrame:
        """A column for each metric, and a row for the whole and for each group, as in `.loc["question", "team"]`."""
        groups = {(by, name): group for by, named in self.summary["by"].items() for name, group in named.items()}
        rows = {("all", "all"): self.summary, **groups}
        index = pd.MultiIndex.from_tuples(rows, names=["by", "group"])
        return pd.DataFrame(list(rows.values()), index, list(self.summary["baseline"]))

    def to_html(self) -> str:
        return to_html(self.title, self.summary, self._scored, self._records)

    def _repr_html_(self) -> str:
        return to_html(self.title, self.summary, self._scored, self._records, whole_page=False)

    def _blocks(self) -> Iterator[Block]:
        summary = self.summary
        for name, groups in summary["by"].items():
            if len(groups) > 1:
                cells = wording.beside_baseline(name, groups, METRICS[:-1])
                yield Table(f"By {name} (label-frequency baseline in brackets)", *cells)
        size = f"{summary['questions']:,} questions in {summary['records']:,} records"
        yield Table(f"{size}; the baseline's frequencies are from {self.baseline_from}", *wording.overall(summary))
        if self.difference:
            yield Table(f"Minus {self.compared_with}, paired", *wording.differences(self.difference))
        if self.reordered and self.reordered["questions"]:
            changed = f"{self.reordered['changed']:,} of {self.reordered['questions']:,}"
            yield Line(f"Reversing the options changed {changed} answers ({self.reordered['rate']:.1%}).")
        yield Line(wording.threshold_advice(summary))


def _frequencies(model: Model, reader: Reader, records: Dataset, **options: Any) -> tuple[Frequencies, str]:
    place = model.model.name_or_path if isinstance(model, Predictor) else os.fspath(model)
    has_files = os.path.isdir(place) or not (isinstance(model, Predictor) or os.path.isfile(place))
    if has_files and (stored := find_file(place, FREQUENCIES_FILE, **options)):
        return read_frequencies(stored), "the model's training data"
    if reader.split != "train" and "train" in reader.splits:
        return count_labels([reader.load("train")["train"]]), "the train split"
    return count_labels([records]), "the scored data itself"


def _score(
    model: Model, records: Dataset, frequencies: Frequencies, **options: Any
) -> tuple[Scored, Scored, Predictor | None]:
    if (path := path_of(model)) and os.path.isfile(path):
        return *score_responses(path, records, frequencies), None
    predictor = open_model(model, **options)
    scored, baseline = score_model(predictor, records, frequencies)
    return scored.tempered(predictor.model.config.temperatures), baseline, predictor


def _name(model: Model) -> str:
    return model.name if isinstance(model, Predictor) else os.path.basename(os.path.abspath(model))


def evaluate(
    model: Model,
    data: Data,
    *,
    error_rate: float = 0.05,
    compare: Model | None = None,
    report: PathLike | None = None,
    resamples: int = 200,
    reorder: int = 200,
    seed: int = 0,
    split: str | None = None,
    **options: Any,
) -> Evaluation:
    """Score a model overall and by group, beside the label-frequency baseline, and find a threshold.

    Args:
        model: A folder, a Hub id, a `Predictor`, or a file with one System One response for each record.
        error_rate: The share of automated answers that may be wrong.
        compare: A second model or file, for a paired interval of the difference.
        report: An HTML file to write, with plots, confusion tables and the most confident mistakes.
        resamples: Bootstrap samples for the 95% intervals; 0 for none.
        reorder: Records to ask again with their options reversed.
        split: By default the only one, or test.
        options: For reading the data, and for loading the model.

    >>> found = processors.evaluate(model, "data", split="test", error_rate=0.02)
    >>> found.to_dict()["questions"], list(found.to_pandas().loc["question"].index)
    (48, ['angry', 'team', 'urgency'])
    """
    reader, settings = Reader.taking(data, split, options), SummaryOptions(error_rate, resamples, seed)
    if report:
        reader.protect(report, path_of(model), path_of(compare))
    records = reader.stored(reader.choose("test"))
    frequencies, origin = _frequencies(model, reader, records, **options)
    with reader.locating():
        scored, baseline, predictor = _score(model, records, frequencies, **options)
        other = _score(compare, records, frequencies, **options)[0] if compare else None
    found = Evaluation(
        f"{_name(model)} on {_name(reader.name)}", summarise(scored, baseline, settings), scored, records
    )
    found.baseline_from = origin
    if predictor and reorder > 0:
        found.reordered = order_sensitivity(predictor, records, reorder, seed)
    if compare and other:
        if len(other) != len(scored) or (other.tags["question"] != scored.tags["question"]).any():
            raise ValueError("the two did not answer the same questions, so they cannot be paired")
        found.difference = paired(Outcomes(scored), Outcomes(other), scored.records, error_rate, resamples, seed)
        found.compared_with = path_of(compare) or _name(compare)
    warn_of_collapse(scored, baseline)
    if report:
        with staged_file(report) as path:
            path.write_text(found.to_html(), encoding="utf-8")
    return found
