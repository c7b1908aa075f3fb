"""What the model's `forward` returns: the loss that every readout shares, and its outputs regrouped by question."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Generic, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers.utils import ModelOutput

from .. import ragged
from ..encoding.spans import IGNORE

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
_NUMBERS: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()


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


@dataclass
class DecisionOutput(ModelOutput):
    """The model's output. A loss of one's own sees nothing else, so the targets are among it.

    Attributes:
        loss: Soft cross-entropy, times each question's weight, averaged over labelled questions.
        logits: `[B, L]`, with each option's logit at its `</opt>`, before any temperature; 0 elsewhere.
        option_question: At each `</opt>`, the index of its question's `<decide>`; -100 elsewhere.
        targets, question_types, option_index, weights: As the collator gave them.
        state_vectors: With `output_state_vectors`, the mean of each state's last hidden states, as `[states, H]`.
        hidden_states: With `output_hidden_states`, the backbone's, each `[B, L, H]`.
        answers: In evaluation, all that `Trainer` keeps: the logits and the targets without the tokens between them.
    """

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    option_question: torch.Tensor | None = None
    targets: torch.Tensor | None = None
    hidden_states: tuple[torch.Tensor, ...] | None = None
    question_types: torch.Tensor | None = None
    option_index: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    state_vectors: torch.Tensor | None = None
    answers: dict[str, torch.Tensor] | None = None

    def by_question(self) -> ByQuestion[torch.Tensor]:
        """Return the logits and the targets with a row for each question. Gradients flow through it."""
        places = Places.of(self["option_question"], self["option_index"])
        logits = cast(torch.Tensor, self.logits).flatten()[places.options]
        targets = self["targets"].flatten()[places.options] if "targets" in self else torch.zeros_like(logits)
        types = self["question_types"].flatten()[places.questions]
        weights = self["weights"].flatten()[places.questions] if "weights" in self else torch.ones_like(types).float()
        mask = in_rows(torch.ones_like(places.options, dtype=torch.bool), places.counts, False)
        padded = in_rows(logits, places.counts, PADDING), in_rows(targets, places.counts, 0)
        return ByQuestion(*padded, mask, types, weights)


@dataclass
class WithoutLabels(DecisionOutput):
    """The output when a `Trainer` has kept the labels, and no collator has seen its arguments.

    It does that for a loss of one's own, and for label smoothing, which would take these logits for one over tokens.
    """

    def __getitem__(self, key: Any) -> Any:
        if key == "logits":
            raise ValueError(
                "`label_smoothing_factor` would replace the loss with one over tokens; use `soft` labels. For a loss "
                f"of your own, read `outputs.logits`, or take the collator and {AS_CALLBACK}"
            )
        return super().__getitem__(key)


NOT_GATHERED = [field.name for field in fields(DecisionOutput) if field.name not in ("loss", "answers")]


def log_sums(values: torch.Tensor, segments: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    """Return the log-sum-exp of each of `count` segments along an axis. `segments` gives each value's."""
    segments = segments.expand_as(values)
    empty = values.new_zeros([count if at == axis % values.dim() else size for at, size in enumerate(values.shape)])
    peaks = (empty - torch.inf).scatter_reduce(axis, segments, values.detach(), "amax")
    return peaks + empty.scatter_add(axis, segments, (values - peaks.gather(axis, segments)).exp()).log()


def summed_loss(logits: torch.Tensor, labels: torch.Tensor, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return weighted soft cross-entropy, summed over the questions. One whose label is -100 adds exactly 0."""
    decide_index = batch["decide_index"]
    is_option = batch["option_index"] >= 0
    question = ((batch["question_types"] >= 0).cumsum(1) - 1).clamp(min=0)
    weights = (labels.gather(1, question) != IGNORE) * batch.get("weights", 1)
    targets = batch["targets"] * weights.gather(1, decide_index) * batch.get("class_weights", 1)
    scores = logits.masked_fill(~is_option, torch.finfo(logits.dtype).min)
    totals = log_sums(scores, decide_index, 1, logits.shape[1]).gather(1, decide_index)
    return (targets * torch.where(is_option, totals - logits, 0)).sum()


def state_vectors(hidden: torch.Tensor, position_ids: torch.Tensor, part_start: torch.Tensor) -> torch.Tensor:
    """Return a unit vector for each record of the batch. A token of padding counts as a record."""
    record = (position_ids.flatten() == 0).cumsum(0) - 1
    in_state = position_ids.gather(1, part_start).flatten() == 0
    sums = hidden.new_zeros(int(record[-1]) + 1, hidden.shape[2], dtype=torch.float32)
    return torch.nn.functional.normalize(sums.index_add(0, record[in_state], hidden.flatten(0, 1)[in_state].float()))


def number_of(model: torch.nn.Module) -> int:
    """Return the model's number. No other model of this process has it, and no other process is likely to."""
    if model not in _NUMBERS:
        _NUMBERS[model] = secrets.randbits(62)
    return _NUMBERS[model]


def model_among(numbers: set[int]) -> Any:
    """Return the model of this process that has one of the numbers, if it still lives. Each rank has its own."""
    return next((model for model, number in _NUMBERS.items() if number in numbers), None)
