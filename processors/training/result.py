"""`Run`: what `train` returns."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jev_dataset.display.results import Block, Line, Result, Table

from ..evaluation.card import RunRecord
from ..evaluation.evaluate import Evaluation
from ..evaluation.wording import beside_baseline
from ..inference.answers import Response
from ..inference.predictor import Predictor

EXAMPLE_MESSAGE = "I am really annoyed! You billed me twice. Please fix this right now."
_QUESTIONS_SHOWN = 12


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

    def to_dict(self) -> dict[str, Any]:
        return {**self.record, "output_dir": self.output_dir, **({"example": self.example} if self.example else {})}

    def _blocks(self) -> Iterator[Block]:
        if metrics := self.record["metrics"]:
            by = "question" if len(metrics["by"]["question"]) <= _QUESTIONS_SHOWN else "type"
            groups = {**metrics["by"][by], "(all)": metrics}
            cells = beside_baseline(by, groups, ("accuracy", "nll", "brier", "ece", "f1"))
            yield Table(f"The {self.record['split']} split (label-frequency baseline in brackets)", *cells)
        else:
            yield Line("The model was not scored, for want of a labelled validation or test split; `split` makes them.")
        if temperatures := self.record["temperatures"]:
            yield Line(f"Temperature {temperatures['choice']:.3f}, fitted on the validation split.")
        if self.example:
            yield Line(f"The example's data is synthetic. Asked about a new message, {EXAMPLE_MESSAGE!r}:")
            rounded = json.loads(json.dumps(self.example["answers"]), parse_float=lambda text: round(float(text), 3))
            yield from (Line(f"  {name}: {json.dumps(answer)}") for name, answer in rounded.items())
        yield Line(f"Saved to {self.output_dir}")
