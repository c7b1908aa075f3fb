"""The model's `[B, L]` outputs, regrouped by question for a loss or a metric of one's own."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from .. import ragged
from ..layouts.markers import IGNORE

Array = TypeVar("Array", np.ndarray, torch.Tensor)
PADDING = -1e9  # its probability is 0, and unlike minus infinity it can be multiplied by a target of 0
AS_CALLBACK = "give it to Trainer in `callbacks` too, as in callbacks=[collator]"
CHANGED_BATCH = f"the collator has shuffled, sampled or mixed a batch that is being scored; {AS_CALLBACK}"
_OF_QUESTIONS = {
    "types": "question_types",
    "weights": "weights",
    "digests": "question_digests",
    "sources": "source",
    "keys": "question_keys",
}


class _ByQuestion(NamedTuple):
    logits: Any
    targets: Any
    mask: Any
    types: Any
    weights: Any


class ByQuestion(_ByQuestion, Generic[Array]):
    """A row for each question, with its options in the record's order.

    Attributes:
        logits, targets: `[questions, most options]`. Padding has a probability of 0 and a target of 0. A question with
            no label has only targets of 0.
        mask: True for the real options.
        types, weights: `[questions]`: 0 for a choice, 1 for a score and 2 for a noul; and each one's `weight`.
    """

    logits: Array
    targets: Array
    mask: Array
    types: Array
    weights: Array


class Places(NamedTuple):
    """Where a batch's options and questions are, counted through its rows end to end, and each question's options."""

    options: torch.Tensor
    questions: torch.Tensor
    counts: torch.Tensor

    @classmethod
    def of(cls, option_question: torch.Tensor, option_index: torch.Tensor) -> "Places":
        rows, columns = (option_question >= 0).nonzero(as_tuple=True)
        order = ((rows << 32) + option_index[rows, columns]).argsort()
        starts = rows[order] * option_question.shape[1]
        decides = starts + option_question[rows, columns][order]
        return cls(starts + columns[order], *decides.unique_consecutive(return_counts=True))


def in_rows(values: torch.Tensor, counts: torch.Tensor, padding: float) -> torch.Tensor:
    """Return the values, so many in each row, with padding behind them."""
    mask = torch.arange(max(1, int(counts.max()) if len(counts) else 0), device=counts.device) < counts[:, None]
    return values.new_full(mask.shape, padding).masked_scatter(mask, values)


@torch.compiler.disable
def answers_of(tensors: Mapping[str, Any], model: int) -> dict[str, torch.Tensor]:
    """Return what metrics and `decode` need of a batch and its logits, with an entry for each option or question.

    `Trainer` keeps these for a whole evaluation, so their size must not be the tokens'. It pads with -100, as here.
    """
    ids = tensors["input_ids"]
    rows, width = ids.shape
    places = Places.of(tensors["option_question"], tensors["option_index"])
    options = torch.bincount(places.options // width, minlength=rows)
    questions = torch.bincount(places.questions // width, minlength=rows)
    answers = {"option_counts": in_rows(places.counts.int(), questions, IGNORE)}
    answers["model"] = ids.new_full((rows, 1), model)
    for name in ("logits", "targets"):
        answers[name] = in_rows(tensors[name].detach().flatten()[places.options], options, IGNORE)
    for name, key in _OF_QUESTIONS.items():
        if (values := tensors.get(key)) is not None:
            answers[name] = in_rows(values.flatten()[places.questions], questions, IGNORE)
    return answers | {name: tensors[name] for name in ("source_names", "augmented") if name in tensors}


class Answers:
    """What `Trainer` has gathered of an evaluation or a prediction, as flat arrays."""

    def __init__(self, prediction: Any) -> None:
        outputs = getattr(prediction, "predictions", prediction)
        batches = outputs if isinstance(outputs, list) else [outputs]  # a list under eval_do_concat_batches=False
        parts = (part for batch in batches for part in (batch if isinstance(batch, tuple) else [batch]))
        self.batches = [part for part in parts if isinstance(part, Mapping)]
        if not self.batches:
            raise ValueError("these are not a PackedDecisionModel's predictions on batches from JevCollator")
        if any("augmented" in batch and batch["augmented"].any() for batch in self.batches):
            raise ValueError(CHANGED_BATCH)
        self.counts = self.of_questions("option_counts").astype(np.int64)

    def __contains__(self, name: str) -> bool:
        return all(name in batch for batch in self.batches)

    def of_questions(self, name: str) -> np.ndarray:
        return np.concatenate([batch[name][batch["option_counts"] > 0] for batch in self.batches])

    def of_options(self, name: str) -> np.ndarray:
        sizes = (batch["option_counts"].clip(0).sum(1, keepdims=True) for batch in self.batches)
        arrays = (batch[name] for batch in self.batches)
        return np.concatenate([array[np.arange(array.shape[1]) < size] for array, size in zip(arrays, sizes)])

    def of_rows(self, name: str) -> list[np.ndarray]:
        return [row[row != IGNORE] for batch in self.batches for row in batch[name]]

    @property
    def rows(self) -> np.ndarray:
        """Return each question's row."""
        return ragged.owners(np.concatenate([(batch["option_counts"] > 0).sum(1) for batch in self.batches]))


def by_question(prediction: Any) -> ByQuestion[np.ndarray]:
    """Return the view of `outputs.by_question()` for what `compute_metrics` is given, or `trainer.predict` returns.

    >>> from transformers import Trainer, TrainingArguments
    >>> predict = processors.Predictor.from_pretrained(model)
    >>> trainer = Trainer(predict.model, TrainingArguments("out"), processors.JevCollator(predict.processor))
    >>> prediction = trainer.predict(predict.processor.encode_dataset(jev_dataset.load("data"))["test"])
    >>> processors.by_question(prediction).logits.shape
    (48, 4)
    """
    answers = Answers(prediction)
    mask = np.arange(answers.counts.max(initial=1)) < answers.counts[:, None]
    logits = np.full(mask.shape, PADDING, np.float32)
    targets = np.zeros(mask.shape, np.float32)
    logits[mask] = answers.of_options("logits")
    targets[mask] = answers.of_options("targets")
    return ByQuestion(logits, targets, mask, answers.of_questions("types"), answers.of_questions("weights"))
