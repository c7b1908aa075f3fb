"""`JevProcessor.decode`: from what `Trainer.predict` gathered to the responses that `Predictor` gives."""

import numpy as np
import pyarrow as pa

from jev_dataset import JevError
from jev_dataset.errors import show

from .. import ragged
from ..artifacts.policy import Response
from ..encoding.identity import token_keys
from ..encoding.spans import find_spans
from ..model import PackedDecisionModel
from ..modeling.output import Answers, model_among
from ..predictor import Predictor, Records
from ..processor import JevProcessor
from ..scorers.base import Logits, Scorer
from ..scorers.packed import PackedScorer


class _Gathered(PackedScorer):
    """It looks each question's logits up by its tokens, so their order, their packs and their ranks play no part."""

    def __init__(self, answers: Answers, model: PackedDecisionModel, processor: JevProcessor) -> None:
        super().__init__(model, processor, None)
        self._live = processor.method.scorer_class()(model, processor, None)
        self._logits = answers.of_options("logits")
        digests = answers.of_questions("digests").tolist()
        self._starts = dict(zip(digests, ragged.offsets_of(answers.counts).tolist()))

    def for_new_states(self) -> Scorer:
        return self._live

    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        sequences, logits = self.encode(table, first_record)
        columns = logits.columns
        ids = ragged.values_of(sequences["input_ids"])
        spans = find_spans(ids, self.processor.markers, self.processor.bos_token_id is not None)
        _, digests = token_keys(ids, spans, ragged.values_of(sequences["question_types"]))
        starts = np.array([self._starts.get(digest, -1) for digest in digests.tolist()], np.int64)
        if (starts < 0).any():
            question = int(np.flatnonzero(logits.answered)[starts.argmin()])
            record = first_record + int(ragged.owners(columns.question_counts)[question]) + 1
            name = columns.questions.field("name")[question].as_py()
            advice = "give the records that were encoded, and the processor that encoded them"
            raise JevError("no prediction", f"for the question {show(name)}; {advice}", f"record {record}")
        logits.values[logits.scored] = self._logits[ragged.ranges(starts, spans.option_counts)]
        if self.artifacts.policy.familiarity:
            return logits._replace(vectors=self._live.state_vectors(columns.states))
        return logits


def decode(
    prediction: object, records: Records, processor: JevProcessor, model: PackedDecisionModel | None
) -> list[Response]:
    answers = Answers(prediction)
    model = model or model_among({int(row[0]) for row in answers.of_rows("model")})
    if model is None:
        raise ValueError("the model that made these predictions is gone, and its calibration with it; give `model`")
    return list(Predictor(_Gathered(answers, model, processor)).stream(records))
