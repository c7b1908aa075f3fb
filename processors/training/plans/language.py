"""The plans of the layouts in which a language model's own head answers."""

import gc
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from jev_dataset.errors import setting

from ...backbones.config import describe
from ...backbones.files import find_file, reading
from ...backbones.kinds import Kind, kind_of
from ...batching.bins import fitting_budget
from ...encoding.columns import Columns
from ...inference.predictor import Predictor
from ...modeling.fitting import fit_head
from ...modeling.loading import text_model
from ...modeling.model import PackedDecisionModel
from ..recipe import Recipe
from .base import Choice, Plan

_STEPS, _MOST_RECORDS = 300, 8  # a step is one record until an epoch has so many steps
_ENOUGH_RECORDS, _MOST_EPOCHS = 600, 2
_LETTERS = 26


def _has_head(recipe: Recipe) -> bool:
    """Whether the backbone was saved as a language model, and not as a bare stack or a sentence encoder."""
    if kind_of(recipe.start, recipe.hub) is not Kind.LANGUAGE_MODEL:
        return False
    with reading(str(find_file(recipe.start, "config.json", recipe.hub))) as config:
        known, names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), config.get("architectures") or []
        return any(name in known or name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in names)


def layouts_for_decoder(recipe: Recipe, samples: Sequence[pa.Table]) -> list[Choice]:
    of_pointer = {
        "head_learning_rate": recipe.head_learning_rate is not None,
        "freeze_backbone": recipe.freeze_backbone,
        "shuffle_options": not recipe.shuffle_options,
        "torch_compile": recipe.arguments.torch_compile,
        "attn_implementation": recipe.loading.weights.get("attn_implementation") == "flex_attention",
    }
    if given := [name for name in of_pointer if of_pointer[name]]:
        return [Choice(None, f"the backbone is a decoder, and {setting(given[0])} is for the pointer head")]
    if not _has_head(recipe):
        return [Choice(None, "the backbone is a decoder with no language-model head")]
    isolates = describe(recipe.start, recipe.hub).takes_mask
    is_narrow = all(Columns(sample).option_counts.max() <= _LETTERS for sample in samples)
    own_head = "the backbone is a language model, whose own head keeps what it knows"
    return [
        *[Choice("likelihood", own_head)] * isolates,
        *[Choice("letters", f"{own_head}, and it cannot isolate options")] * bool(is_narrow),
        Choice(None, "the backbone is a decoder whose own head cannot answer these questions"),
    ]


class LanguagePlan(Plan):
    """The model starts as good as its backbone, so it takes few and small steps."""

    shows_untrained = True

    def before_adapter(self, model: PackedDecisionModel) -> None:
        """The vocabulary's matrices stay as they are, and so does whatever does not read text."""
        model.backbone.requires_grad_(False)
        text_model(model.backbone).requires_grad_()
        model.get_input_embeddings().requires_grad_(False)

    def budget(self, sample: pa.Table, lengths: np.ndarray) -> int:
        records = min(_MOST_RECORDS, (self.data.sequence_count or _MOST_RECORDS * _STEPS) / _STEPS)
        if records >= _MOST_RECORDS:
            return super().budget(sample, lengths)
        return fitting_budget(lengths.tolist(), int(np.clip(max(1, records) * lengths.mean(), 64, self.ceiling)))

    def epochs(self, steps_an_epoch: float) -> int:
        return max(1, min(_MOST_EPOCHS, round(_ENOUGH_RECORDS / (self.data.sequence_count or 1))))

    def learning_rate(self, config: PreTrainedConfig) -> float:
        return min(5e-5, 5e-5 * 576 / config.hidden_size)


class LikelihoodPlan(LanguagePlan):
    shuffles_options = False  # their order cannot matter

    def before_adapter(self, model: PackedDecisionModel) -> None:
        fit = fit_head(model.to(self.arguments.device), self.processor, self.sequences, self.data.teacher_mix)
        if fit.pairs:
            self.say(f"{fit.pairs:,} options repeat, so each has a learnt bias")
        super().before_adapter(model)

    def head_learning_rate(self) -> float:
        return 1e-2 * bool(self.arguments.learning_rate)


class LettersPlan(LanguagePlan):
    def before_adapter(self, model: PackedDecisionModel) -> None:
        if self.recipe.freeze_backbone:
            raise ValueError(f"the letters layout has no head, so {setting('freeze_backbone')} leaves nothing to train")
        super().before_adapter(model)

    @classmethod
    def after_trainer(cls, staged: Path, recipe: Recipe) -> None:
        """An adapter is merged, so that the result is a plain language model."""
        if recipe.lora_rank:
            gc.collect()
            merged = Predictor.from_pretrained(staged, "cpu", **recipe.reloading.keywords())
            shutil.rmtree(staged)
            merged.documents = {}
            merged.save_pretrained(staged)
