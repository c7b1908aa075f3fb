"""`Run`: what `train` returns."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jev_dataset.display import Block, Cell, Grid, Line, Result, paragraph

from ..artifacts.policy import Response
from ..artifacts.thresholds import Safe
from ..evaluation.calibration import BesideFrozen, HeldOut, RunRecord
from ..evaluation.evaluate import Evaluation
from ..evaluation.metrics import HEADINGS, Metrics, headline
from ..evaluation.wording import beside_baseline, interval, stored_thresholds
from ..predictor import Predictor

EXAMPLE_MESSAGE = "I am really annoyed! You billed me twice. Please fix this right now."
_QUESTIONS_SHOWN = 12
_SHOWN = ("accuracy", "nll", "brier", "ece", "f1")


def _stages(title: str, **stages: Metrics) -> Grid:
    by_stage = {name.replace("_", " "): headline(metrics) for name, metrics in stages.items()}
    names = [name for name in _SHOWN if all(name in values for values in by_stage.values())]
    rows: list[list[Cell]] = [[stage, *(values[name] for name in names)] for stage, values in by_stage.items()]
    return Grid(title, ["", *(HEADINGS.get(name, name) for name in names)], rows)


def _beside_frozen(beside: BesideFrozen) -> Iterator[Block]:
    if beside["frozen"] and beside["tuned"]:
        yield _stages(
            "Before and after fine-tuning", **{"frozen head": beside["frozen"], "fine-tuned": beside["tuned"]}
        )
    if beside["kept"] and beside["tuned"]:
        yield Line("Fine-tuning did harm on the validation split, so the frozen head was kept.")


def _held_out(held_out: HeldOut) -> Grid:
    rows: list[list[Cell]] = []
    for stage, mean in {"untrained backbone": held_out["untrained"], "trained": held_out["trained"]}.items():
        bounds = mean["intervals"]
        rows.append([stage, mean["accuracy"], interval(bounds, "accuracy"), mean["nll"], interval(bounds, "nll")])
    header = ["", "accuracy", "95% interval", "NLL", "95% interval"]
    return Grid(f"The mean over {held_out['trained']['sources']:,} held-out sources", header, rows)


@dataclass(repr=False)
class Run(Result):
    """A finished run.

    Attributes:
        predictor: The model as it was saved, with its temperatures.
        evaluation: Its metrics on the test split, or else the validation split; None if neither has labels.
        record: The run's settings and figures, as in `jev_run.json`.
        example: On the example data, the response to a new message.
    """

    output_dir: str
    predictor: Predictor
    evaluation: Evaluation | None
    record: RunRecord
    example: Response | None = None

    @property
    def safe(self) -> dict[str, Safe]:
        """Return each question's stored `threshold`, and its `coverage` on the held-out records."""
        shown = (
            max(by_cut.values(), key=lambda measurement: measurement.coverage)
            for by_cut in self.predictor.policy.measurements.values()
        )
        return {
            measurement.name: Safe(measurement.threshold, measurement.coverage, measurement.needed)
            for measurement in shown
        }

    def to_dict(self) -> dict[str, Any]:
        content = {**self.record, "output_dir": self.output_dir, "thresholds": self.predictor.policy.thresholds}
        return {**content, **({"example": self.example} if self.example else {})}

    def _blocks(self) -> Iterator[Block]:
        if metrics := self.record["metrics"]:
            by = "question" if len(metrics["by"]["question"]) <= _QUESTIONS_SHOWN else "type"
            groups = {**metrics["by"][by], "(all)": metrics}
            cells = beside_baseline(by, groups, _SHOWN)
            yield Grid(f"The {self.record['split']} split (label-frequency baseline in brackets)", *cells)
        else:
            yield Line("The model was not scored, for want of a labelled validation or test split; `split` makes them.")
        if metrics and (untrained := self.record["untrained"]):
            yield _stages("Before and after training", untrained_backbone=untrained, trained=metrics)
        if held_out := self.record["held_out"]:
            yield _held_out(held_out)
        if beside := self.record["frozen"]:
            yield from _beside_frozen(beside)
        if set((temperatures := self.predictor.policy.temperatures).values()) - {1}:
            yield Line(f"Temperature {temperatures['choice']:.3f}, fitted on held-out answers.")
        if self.predictor.policy.thresholds:
            yield paragraph(stored_thresholds(self.predictor.policy))
        if self.example:
            yield Line(f"The example's data is synthetic. Asked about a new message, {EXAMPLE_MESSAGE!r}:")
            rounded = json.loads(json.dumps(self.example["answers"]), parse_float=lambda text: round(float(text), 3))
            yield from (Line(f"  {name}: {json.dumps(answer)}") for name, answer in rounded.items())
        yield Line(f"Saved to {self.output_dir}")
