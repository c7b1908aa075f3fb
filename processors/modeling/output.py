"""What the model's `forward` returns."""

from dataclasses import dataclass, fields
from typing import Any, cast

import torch
from transformers.utils import ModelOutput

from .views import AS_CALLBACK, PADDING, ByQuestion, Places, in_rows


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
