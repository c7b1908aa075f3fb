"""What the model's `forward` returns."""

from dataclasses import dataclass

import torch
from transformers.utils import ModelOutput


@dataclass
class DecisionOutput(ModelOutput):
    """The model's output. `compute_metrics` sees nothing else, so the targets are among it.

    Attributes:
        loss: Soft cross-entropy, averaged over labelled questions.
        logits: `[B, L]`, with each option's logit at its `</opt>`, before any temperature; 0 elsewhere.
        option_question: At each `</opt>`, the index of its question's `<decide>`; -100 elsewhere.
        targets, question_types: As the collator gave them.
        question_keys: In evaluation, at each `<decide>`, a number that equal questions share.
        state_vectors: With `output_state_vectors`, the mean of each state's last hidden states, as `[states, H]`.
        hidden_states: With `output_hidden_states`, the backbone's, each `[B, L, H]`.
    """

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    option_question: torch.Tensor | None = None
    targets: torch.Tensor | None = None
    hidden_states: tuple[torch.Tensor, ...] | None = None
    question_types: torch.Tensor | None = None
    question_keys: torch.Tensor | None = None
    state_vectors: torch.Tensor | None = None
