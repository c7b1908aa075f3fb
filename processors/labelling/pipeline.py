"""Other people's models as teachers, through transformers' own `pipeline("decision")`."""

import os
from collections.abc import Generator, Iterable
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

import transformers
from jinja2 import TemplateError
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from jev_dataset.errors import setting
from jev_dataset.records.labels import as_text
from jev_dataset.records.questions import bare_question
from jev_dataset.records.record import Record, digest
from jev_dataset.records.values import encode, loads

from ..backbones.errors import UnsupportedBackbone
from ..backbones.files import find_file, read_json
from ..backbones.foreign import has_other_head, has_own_pipeline, pipeline_head, why_pipeline_only
from ..backbones.kinds import OURS, kind_of
from ..encoding.identity import as_asked
from ..encoding.mapped import load_tokenizer
from ..modeling.loading import refuse_missing
from ..options import Hub, ModelArguments
from ..scorers.loading import device_of
from ..scorers.untrained import needs_layout
from .journal import Answers
from .remote import Refused
from .server import shares_in
from .teacher import Teacher


def _reads_images(name: str, hub: Hub) -> bool:
    model_type = read_json(name, "config.json", hub).get("model_type")
    return model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def needs_pipeline(name: str, model_args: ModelArguments) -> bool:
    """Tell whether only the pipeline answers with a model.

    It has a head or a prompt of its own, or is an adapter of a chat model, or has no class for text alone.
    """
    hub = model_args.hub
    if kind_of(name, hub) in OURS or has_other_head(name, hub):
        return False
    if why_pipeline_only(name, hub) or read_json(name, "adapter_config.json", hub).get("task_type") == "CAUSAL_LM":
        return True
    is_causal = read_json(name, "config.json", hub).get("model_type") in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return not is_causal and _reads_images(name, hub) and needs_layout(name, model_args)


def _load(name: str, hub: Hub, weights: dict[str, Any]) -> tuple[PreTrainedModel, Any]:
    """Return a model and its decision config. From a name alone, the pipeline would give a plain Qwen a random head."""
    from transformers.decision import DecisionConfig
    from transformers.decision.modeling_utils import DecisionMixin

    model_type = read_json(name, "config.json", hub).get("model_type")
    loader = transformers.AutoModelForImageTextToText if _reads_images(name, hub) else transformers.AutoModelForCausalLM
    config = decision_config = None
    if head := pipeline_head(name, hub):
        kind = getattr(transformers, modeling_auto.MODEL_FOR_DECISION_MAPPING_NAMES.get(model_type, ""), None)
        config, decision_config = kind.checkpoint_config(name, **hub.location()) if kind else (None, None)
        if not (kind and (config or model_type == kind.config_class.model_type)):
            raise UnsupportedBackbone(f"{name} has {head}, but transformers cannot read it with this model's files")
        loader = super(DecisionMixin, kind)  # the mixin's own loading cannot say which weights are missing
    model, report = loader.from_pretrained(name, config=config, output_loading_info=True, **hub.keywords(), **weights)
    refuse_missing(name, set(report["missing_keys"]) - {"proj.bias"})  # a head that has no bias gets zeros
    return model, decision_config or DecisionConfig.from_pretrained(name, **hub.location())


def _open_pipeline(name: str, model_args: ModelArguments) -> Any:
    if not find_spec("transformers.decision"):
        raise OSError(f'{name} answers only through pipeline("decision"): pip install --upgrade transformers')
    hub = model_args.hub
    device = device_of(model_args.device)
    weights = {"dtype": "float32" if device.type == "cpu" else "auto", **model_args.loading.weights}
    weights["use_safetensors"] = True
    if has_own_pipeline(name, hub):
        return transformers.pipeline("decision", name, device=device, model_kwargs=weights, **hub.keywords())
    model, config = _load(name, hub, weights)
    if config.adapter:  # the pipeline would take it from the main branch, and as a pickle too
        adapter = model_args.within(config.adapter).hub
        if not find_file(name, "adapter_model.safetensors", adapter):
            raise FileNotFoundError(f"{name} has no {config.adapter}/adapter_model.safetensors")
        model.load_adapter(name, adapter_kwargs=dict(adapter.location()))
    settings = {"tokenizer": load_tokenizer(name, hub), "decision_config": replace(config, adapter=None)}
    if _reads_images(name, hub) and not config.chat_template:  # its chat template is then its processor's
        settings["processor"] = transformers.AutoProcessor.from_pretrained(name, **hub.keywords())
    return transformers.pipeline("decision", model, device=device, **settings)


class PipelineTeacher(Teacher):
    """A record that the pipeline refuses, or whose state passes the model's positions, gets no answer."""

    def __init__(self, name: str, model_args: ModelArguments) -> None:
        super().__init__()
        given = {"token_budget": model_args.token_budget, "autocast": model_args.autocast, "debias": model_args.debias}
        if unused := [*model_args.encoding, *(key for key, value in given.items() if value)]:
            raise ValueError(f"{name} answers through transformers' pipeline, which takes no {setting(unused[0])}")
        self.name = os.path.basename(os.path.abspath(name))
        self._pipeline = _open_pipeline(name, model_args)
        model = self._pipeline.model
        self._positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        tensors = model.state_dict().values()
        sample = [tensor.flatten()[:: 1 + tensor.numel() // 64].float().tolist() for tensor in tensors]
        config = getattr(self._pipeline, "decision_config", None)
        self.key = str(digest(encode([sample, config and asdict(config)])))

    def _answer(self, record: Record) -> Answers:
        state = loads(record.state)
        if self._positions and len(self._pipeline.tokenizer.tokenize(as_text(state))) > self._positions:
            raise Refused(f"its state passes the model's {self._positions:,} positions")
        asked = {question.name: bare_question(question) for question in record.questions}
        try:
            answers = self._pipeline({"state": state, "questions": asked})
        except (ValueError, IndexError, TemplateError) as error:
            raise Refused(str(error)) from None
        return [shares_in(answers.get(question.name), question) for question in record.questions]

    def _counted(self, record: Record) -> Answers:
        key = digest(encode([self.key, record.state, as_asked(record.questions)]))
        if stored := self.journal.recall(key, record):
            self.recalled += 1
            return self._count(stored[0])
        try:
            answers = self._answer(record)
        except Refused as error:
            return self._count([None] * len(record.questions), str(error))
        self.journal.store([(key, record, answers)])
        return self._count(answers)

    def answers(self, records: Iterable[Record]) -> Generator[Answers, None, None]:
        return (self._counted(record) if record.questions else self._count([]) for record in records)
