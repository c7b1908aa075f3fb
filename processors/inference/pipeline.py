"""Answers through transformers' experimental `pipeline("decision")`, where there is one. Only this module knows it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import pyarrow as pa
import torch
from transformers import PreTrainedTokenizerBase

from jev_dataset.errors import show
from jev_dataset.io.outputs import PathLike
from jev_dataset.io.reading import parse_objects
from jev_dataset.records.record import to_tables
from jev_dataset.records.values import Json

from .. import ragged
from ..artifacts.policy import Answer
from ..backbones import check_config, find_file
from ..model import PackedDecisionModel
from ..modeling.configuration import PackedDecisionConfig
from ..options import Hub
from ..predictor import Predictor
from ..processor import JevProcessor


@dataclass
class _Question:
    name: str
    answers: dict[str, Answer]  # the request's, which `decide` fills in

    def answer(self, probabilities: list[float]) -> Answer:
        return self.answers[self.name]


if find_spec("transformers.decision"):
    from transformers import AutoModelForDecision
    from transformers.decision import DecisionConfig
    from transformers.decision.modeling_utils import DecisionMixin

    class Prompts(DecisionConfig):
        """Stands in for the chat template: a request becomes the very sequences that training saw."""

        processor: JevProcessor

        def prepare_inputs(
            self, request: Json, tokenizer: PreTrainedTokenizerBase
        ) -> list[tuple[dict[str, Any], list[_Question]]]:
            request = json.loads(request) if isinstance(request, str) else request
            (table,) = to_tables(parse_objects([request], "request"))
            sequences = self.processor.encode_batch(table)
            stored = table["questions"][0].as_py()
            if skipped := set(range(len(stored))) - set(ragged.values_of(sequences["question_ids"]).tolist()):
                raise ValueError(f"question {show(stored[min(skipped)]['name'])} does not fit this model, even alone")
            ids = torch.tensor([ragged.values_of(sequences["input_ids"]).tolist()])  # the server counts them
            answers: dict[str, Answer] = {}
            questions = [_Question(question["name"], answers) for question in stored]
            return [({"input_ids": ids, "table": table, "on_answers": answers.update}, questions)]

    class PackedDecisionModelForPipeline(PackedDecisionModel, DecisionMixin):
        @classmethod
        def checkpoint_config(
            cls, name: str, **options: object
        ) -> tuple[PackedDecisionConfig | None, DecisionConfig | None]:
            """Tell `transformers serve` whether a checkpoint is of this class."""
            if check_config(name, Hub.of(options)) != PackedDecisionConfig.model_type:
                return None, None
            return PackedDecisionConfig.from_pretrained(name, **Hub.of(options).location()), DecisionConfig()

        @classmethod
        def from_pretrained(cls, name: PathLike, *args: object, **options: object) -> Any:
            if find_file(name, "adapter_config.json", Hub.of(options)):
                raise ValueError(
                    "the pipeline cannot load an adapter; merge it with "
                    "Predictor.from_pretrained(ADAPTER).save_pretrained(DIR)"
                )
            model = super().from_pretrained(name, *args, **options)
            model.decision_config = Prompts()
            model.decision_config.processor = JevProcessor.from_pretrained(name, **Hub.of(options).keywords())
            return model

        def decide(
            self,
            decision_config: Prompts,
            table: pa.Table,
            on_answers: Callable[[dict[str, Answer]], None],
            **_: object,
        ) -> list[torch.Tensor]:
            if not isinstance(decision_config, Prompts):
                raise ValueError("this model has its own token layout and temperature, so it takes no decision_config")
            predictor = Predictor(self, decision_config.processor)
            (logits,) = predictor.stream_logits([table])
            on_answers(next(predictor.responses(logits))["answers"])
            return [torch.tensor(shares, dtype=torch.float64).log() for shares in predictor.probabilities(logits)]

    AutoModelForDecision.register(PackedDecisionConfig, PackedDecisionModelForPipeline, exist_ok=True)
