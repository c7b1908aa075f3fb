"""The plan for training a language model on the likelihood of its options."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from jev_dataset.errors import setting

from ...backbones import Kind, find_file, kind_of, reading
from ...model import PackedDecisionModel
from ...modeling.loading import text_model
from ...packing import fitting_budget
from ...training.plan import Choice, Plan
from ...training.recipe import Recipe
from ...traits import describe
from ...tuning import fit_head

_STEPS = 300  # a step is one record until an epoch has so many steps
_MOST_RECORDS = 8
_ENOUGH_RECORDS = 600
_MOST_EPOCHS = 2
OWN_HEAD = "the backbone is a language model, whose own head keeps what it knows"


def _has_head(recipe: Recipe) -> bool:
    """Tell whether the backbone was saved as a language model, and not as a bare stack or a sentence encoder."""
    if kind_of(recipe.start, recipe.hub) is not Kind.LANGUAGE_MODEL:
        return False
    with reading(str(find_file(recipe.start, "config.json", recipe.hub))) as config:
        known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        names = config.get("architectures") or []
        return any(name in known or name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in names)


def why_not_own_head(recipe: Recipe) -> str | None:
    """Say why this run cannot answer through a language model's own head, if it cannot."""
    if describe(recipe.start, recipe.hub).two_way:
        return "the backbone is an encoder"
    of_pointer = {
        "head_learning_rate": recipe.head_learning_rate is not None,
        "freeze_backbone": recipe.freeze_backbone,
        "shuffle_options": not recipe.shuffle_options,
        "torch_compile": recipe.arguments.torch_compile,
        "attn_implementation": recipe.loading.weights.get("attn_implementation") == "flex_attention",
    }
    if given := [name for name in of_pointer if of_pointer[name]]:
        return f"the backbone is a decoder, and {setting(given[0])} is for the pointer head"
    return None if _has_head(recipe) else "the backbone is a decoder with no language-model head"


class LanguagePlan(Plan):
    """The model starts as good as its backbone, so it takes few and small steps."""

    shows_untrained = True

    def prepare(self, model: PackedDecisionModel) -> None:
        """Choose the weights to train.

        The vocabulary's matrices stay as they are, and so does whatever does not read text.
        """
        super().prepare(model)
        model.backbone.requires_grad_(False)
        text_model(model.backbone).requires_grad_()
        model.get_input_embeddings().requires_grad_(False)

    def budget(self, sample: pa.Table, lengths: np.ndarray, ceiling: int) -> int:
        records = min(_MOST_RECORDS, (self.sequence_count or _MOST_RECORDS * _STEPS) / _STEPS)
        if records >= _MOST_RECORDS:
            return super().budget(sample, lengths, ceiling)
        return fitting_budget(lengths.tolist(), int(np.clip(max(1, records) * lengths.mean(), 64, ceiling)))

    def epochs(self, steps_an_epoch: float) -> int:
        return max(1, min(_MOST_EPOCHS, round(_ENOUGH_RECORDS / (self.sequence_count or 1))))

    def learning_rate(self, config: PreTrainedConfig) -> float:
        return min(5e-5, 5e-5 * 576 / config.hidden_size)


class LikelihoodPlan(LanguagePlan):
    shuffles_options = False  # their order cannot matter

    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        if why_not_own_head(recipe) or not describe(recipe.start, recipe.hub).takes_mask:
            return None
        return Choice("likelihood", OWN_HEAD, may_fail=True)

    def prepare(self, model: PackedDecisionModel) -> None:
        super().prepare(model)
        sequences = self.sequences.remove_columns("asked")  # the run has read its questions already
        fit = fit_head(model.to(self.fitting_device), self.processor, sequences, self.data.teacher_mix)
        if fit.pairs:
            self.say(f"{fit.pairs:,} options repeat, so each has a learnt bias")

    def head_learning_rate(self) -> float:
        return 1e-2 * bool(self.arguments.learning_rate)
