"""Out-of-fold answers for labelled records, from a frozen encoder whose head is fitted fold by fold."""

from dataclasses import replace

import numpy as np
from datasets import Dataset

from jev_dataset.corpus.splits import units_of

from ... import ragged
from ...artifacts.states import out_of_fold_scores
from ...collator import JevCollator
from ...evaluation.scored import Scored
from ...model import PackedDecisionModel
from ...options import EncodingOptions, ModelArguments
from ...predictor import Predictor
from ...processor import JevProcessor
from ...scorers.base import Logits
from ...scorers.packed import PackedScorer, device_of
from .frozen import Frozen, cross_validate, read_frozen
from .readout import head_of, text_reader

FOLDS = 5
_SMALL = 1000  # so few records get twice the folds


def frozen_encoder(backbone: str, model_args: ModelArguments) -> Predictor:
    """Open any backbone as a bi-encoder, for its vectors alone."""
    encoding: EncodingOptions = {**model_args.encoding, "on_overflow": "raise", "option_layout": "bi-encoder"}
    processor = JevProcessor.from_backbone(backbone, **model_args.hub.keywords(), **encoding)
    model = PackedDecisionModel.from_backbone(backbone, processor, **model_args.loading.keywords())
    return Predictor(model.to(device_of(model_args.device)), processor, model_args.token_budget)


def _folds(data: Dataset, count: int) -> np.ndarray:
    """Return each record's fold. Copies of a text, and the rows of a group, share one."""
    return np.unique(units_of(data), return_inverse=True)[1] % count


def cross_validated(model: PackedDecisionModel, processor: JevProcessor, data: Dataset, frozen: Frozen) -> Logits:
    """Return each record's logits from a head that never saw it.

    `frozen` was read from these records, in their order.
    """
    _, logits = PackedScorer(model, processor, None).encode(data.with_format("arrow")[:], 0)
    numbers = np.flatnonzero(logits.answered)[frozen.numbers]
    logits = logits._replace(answered=np.isin(np.arange(len(logits.answered)), numbers))
    folds = _folds(data, 2 * FOLDS if len(data) <= _SMALL else FOLDS)
    logits.values[logits.scored] = cross_validate(
        head_of(model), frozen, np.repeat(folds, logits.columns.question_counts)[numbers]
    )
    records = ragged.owners(logits.columns.question_counts)[numbers]
    state_folds = np.zeros(len(frozen.problem.vectors), np.int64)
    state_folds[frozen.problem.states] = folds[records]
    scores = dict(
        zip(
            records.tolist(),
            out_of_fold_scores(frozen.problem.vectors.numpy(), state_folds)[frozen.problem.states].tolist(),
        )
    )
    return logits._replace(
        states=[state._replace(score=scores.get(at, np.inf)) for at, state in enumerate(logits.states)]
    )


def out_of_fold(encoder: Predictor, data: Dataset) -> Scored | None:
    """Return each labelled question whose options repeat, answered by a head that never saw its state.

    Wrong labels blur the first fit, so there is a second one without the labels that the first found far too unlikely.
    The tag `place` is each question's place in its record.
    """
    model = encoder.model
    encoded = encoder.processor.encode_dataset(data)
    frozen = read_frozen(text_reader(model, encoder.scorer.budget), JevCollator(encoder.processor), encoded, FOLDS)
    if frozen is None:
        return None
    table = data.with_format("arrow")[:]
    counts = frozen.problem.counts
    sizes = ragged.lengths_of(table["questions"])
    records = ragged.owners(sizes)[frozen.numbers]
    places = ragged.ranges(sizes * 0, sizes)[frozen.numbers]
    folds = _folds(data, FOLDS)[records]
    first = ragged.log_softmax(cross_validate(head_of(model), frozen, folds), counts)
    scored = Scored(first, frozen.problem.targets.astype(np.float64), counts, frozen.kinds, records, {"place": places})
    trusted = ragged.sums(np.exp(first) * scored.gold, counts) >= 0.1 * np.exp(ragged.maxima(first, counts))
    second = cross_validate(head_of(model), frozen, folds, trusted)
    return replace(scored, log_probs=ragged.log_softmax((first + second) / 2, counts))
