"""`fit_head`: fits a readout's table on a backbone that stays as it is."""

from collections.abc import Sequence

from jev_dataset.records.schema import Split

from ..attention.probe import in_eval_mode
from ..collator import Batch, EncodedRow, JevCollator
from ..model import PackedDecisionModel
from ..modeling.readout import HeadFit
from ..processor import JevProcessor


class RecordingCollator(JevCollator):
    """Tells a model of each batch, for a fit that does not go through its `forward`."""

    def __init__(self, model: PackedDecisionModel, processor: JevProcessor, teacher_mix: float | None) -> None:
        super().__init__(processor, teacher_mix=teacher_mix)
        self._recorder = model.recorder

    def __call__(self, rows: Sequence[EncodedRow]) -> Batch:
        batch = super().__call__(rows)
        self._recorder.add(batch["state_digests"].unique())
        return batch


def fit_head(
    model: PackedDecisionModel, processor: JevProcessor, encoded: Split, teacher_mix: float | None = None
) -> HeadFit:
    """Give the head learnt weights for each option that repeats, while the backbone stays as it is.

    It takes at most one forward pass over the states. Call it before `add_lora` and `Trainer`, which then fine-tunes
    them. Weights that the model already has are kept, or are the start for the new fit.

    Args:
        encoded: A split from `processor.encode_dataset`. Only its first 50,000 sequences are read, so shuffle it.
        teacher_mix: As for `JevCollator`.

    >>> processor = processors.JevProcessor.from_backbone(backbone, option_layout="bi-encoder")
    >>> model = processors.PackedDecisionModel.from_backbone(backbone, processor)
    >>> processors.fit_head(model, processor, processor.encode_dataset(jev_dataset.load("data"))["train"])
    HeadFit(sequences=48, pairs=9, covered=1.0)
    """
    if hasattr(model, "peft_config"):
        raise ValueError("fit_head takes a model with no adapter yet")
    with in_eval_mode(model):
        fit = model.head.fit(model, RecordingCollator(model, processor, teacher_mix), encoded)
    model.recorder.add_questions(encoded)
    if fit.pairs:
        model.recorder.note_update()
    return fit
