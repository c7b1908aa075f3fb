"""Chooses the teacher for each kind of model. Other people's models answer through `pipeline("decision")`."""

import os
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from jinja2 import TemplateError
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from jev_dataset.errors import pick, setting
from jev_dataset.records.questions import as_text, bare_question
from jev_dataset.records.record import Record, digest
from jev_dataset.records.values import Json, encode, loads

from .. import methods
from ..backbones import (
    DECISION_FILE,
    OURS,
    UnsupportedBackbone,
    check_config,
    find_file,
    has_other_head,
    has_own_pipeline,
    is_url,
    kind_of,
    pipeline_head,
    read_json,
    refuse_foreign,
    why_pipeline_only,
)
from ..encoding.identity import as_asked
from ..encoding.mapped import load_tokenizer
from ..modeling.loading import parameter_count, refuse_missing
from ..options import Hub, Loading, ModelArguments, ServerOptions, TeacherOptions
from ..predictor import Model, Predictor
from ..scorers.base import needs_layout
from ..scorers.packed import device_of
from .predict import path_of
from .remote import Refused, RemoteTeacher
from .servers import ChatTeacher, DecisionsTeacher, ServerTeacher, shares_in
from .teacher import Answers, LocalTeacher, Teacher

APIS: dict[str, type[RemoteTeacher]] = {"systemone": ServerTeacher, "chat": ChatTeacher, "decisions": DecisionsTeacher}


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

    model_type = check_config(name, hub)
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


def _add_adapter(model: PreTrainedModel, name: str, hub: Hub) -> None:
    """Load an adapter whole, and from safetensors. The pipeline would take a pickle too, and from the main branch."""
    if not find_file(name, "adapter_model.safetensors", hub):
        raise FileNotFoundError(f"{name} has no {Path(hub.subfolder or '', 'adapter_model.safetensors')}")
    refuse_missing(name, model.load_adapter(name, adapter_kwargs=dict(hub.location())).missing_keys)


def _open_pipeline(name: str, model_args: ModelArguments) -> Any:
    """Open a model in the pipeline. An adapter takes its base's tokenizer and prompt, unless it has its own."""
    if not find_spec("transformers.decision"):
        has = why_pipeline_only(name, model_args.hub) or "no layout"
        raise OSError(f'{name} has {has}, so it needs pipeline("decision"): pip install --upgrade transformers')
    from transformers.decision import DecisionConfig

    hub = model_args.hub
    device = device_of(model_args.device)
    weights = {"dtype": "float32" if device.type == "cpu" else "auto", **model_args.loading.weights}
    weights["use_safetensors"] = True
    if has_own_pipeline(name, hub):
        check_config(name, hub)
        if hub.local_files_only or hub.subfolder:  # the pipeline would take those for settings of its own
            name = os.path.dirname(str(find_file(name, "config.json", hub)))
        named = {"revision": hub.revision, "token": hub.token, "trust_remote_code": bool(hub.trust_remote_code)}
        weights["cache_dir"] = hub.cache_dir
        return transformers.pipeline("decision", name, device=device, model_kwargs=weights, **named)
    adapter = read_json(name, "adapter_config.json", hub)
    is_adapter = bool(adapter) and not find_file(name, "config.json", hub)
    base = adapter["base_model_name_or_path"] if is_adapter else name
    of_base = model_args.loading.at(adapter.get("revision")).hub if is_adapter else hub
    if is_adapter and has_other_head(base, of_base):
        refuse_foreign(base, of_base)
    model, config = _load(base, of_base, weights)
    if config.adapter:
        _add_adapter(model, base, of_base.within(config.adapter))
    if is_adapter:
        _add_adapter(model, name, hub)
        if find_file(name, DECISION_FILE, hub) or why_pipeline_only(name, hub):
            config = DecisionConfig.from_pretrained(name, **hub.location())
    words = (name, hub) if find_file(name, "tokenizer_config.json", hub) else (base, of_base)
    settings = {"tokenizer": load_tokenizer(*words), "decision_config": replace(config, adapter=None)}
    if _reads_images(base, of_base) and not config.chat_template:  # its chat template is then its processor's
        settings["processor"] = transformers.AutoProcessor.from_pretrained(base, **of_base.keywords())
    return transformers.pipeline("decision", model, device=device, **settings)


def _as_content(value: Json) -> Json:
    """Return a number or a boolean as its text, since the pipeline's templates take only texts, lists and objects."""
    return value if isinstance(value, dict | list | None) else as_text(value)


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
        state = _as_content(loads(record.state))
        if self._positions and len(self._pipeline.tokenizer.tokenize(as_text(state))) > self._positions:
            raise Refused(f"its state passes the model's {self._positions:,} positions")
        asked = {question.name: bare_question(question) for question in record.questions}
        for question in asked.values():
            if isinstance(levels := question.get("criteria"), list):
                question["criteria"] = list(map(_as_content, levels))
        try:
            answers = self._pipeline({"state": state, "questions": asked})
        except (ValueError, IndexError, TypeError, TemplateError) as error:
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


def refuse_unused(models: Sequence[Model], options: TeacherOptions) -> None:
    """Refuse an option that none of the models would read."""
    names = list(map(path_of, models))
    is_server = [bool(name and is_url(name)) for name in names]
    if not any(is_server) and (unused := list(pick(ServerOptions, options))):
        raise ValueError(f"{setting(unused[0])} is for a server, and no URL was given")
    model_args = ModelArguments.of(options)
    unused = (
        model_args.changes()
        + ["token_budget"] * bool(model_args.token_budget)
        + ["debias"] * (model_args.debias is not None)
    )
    if unused and all(served or (name and os.path.isfile(name)) for name, served in zip(names, is_server)):
        raise ValueError(f"{setting(unused[0])} is for a model, and not for a server or saved responses")


def _open_chat_model(name: str, model_args: ModelArguments) -> Predictor:
    """Open a chat model in the layout that suits its size. One with a `decision.json` was made for letters."""
    if not load_tokenizer(name, model_args.hub).chat_template:
        advice = f"to ask it as a language model, give {setting('option_layout', methods.language_layouts()[0])}"
        kinds = "a trained decision model, an NLI model, a sentence encoder, nor a chat model"
        raise ValueError(f"{name} is neither {kinds}; {advice}")
    dtype = "float32" if device_of(model_args.device).type == "cpu" else "auto"
    loading = Loading(model_args.hub, {"dtype": dtype, **model_args.loading.weights})
    model_args = replace(model_args, loading=loading, encoding={"on_overflow": "skip", **model_args.encoding})
    *preferred, last = methods.language_layouts(parameter_count(name, model_args.hub))
    if find_file(name, DECISION_FILE, model_args.hub):
        return Predictor.open(name, model_args.with_layout(methods.language_layouts(sys.maxsize)[0]))
    for layout in preferred:
        with suppress(UnsupportedBackbone):  # such as a backbone that cannot isolate options
            return Predictor.open(name, model_args.with_layout(layout))
    return Predictor.open(name, model_args.with_layout(last))


def _open_server(url: str, api: str = "systemone", server_model: str | None = None, concurrency: int = 4) -> Teacher:
    if api not in APIS:
        raise ValueError(f"{setting('api')} is one of {', '.join(APIS)}, not {api!r}")
    for other, route in {"decisions": "/decisions", "chat": "/chat/completions"}.items():
        if api != other and url.rstrip("/").endswith(route):
            raise ValueError(f"{route} is not a route of {api}; give {setting('api', other)}")
    return APIS[api](url, server_model, concurrency)


def open_teacher(model: Model, model_args: ModelArguments, server: ServerOptions) -> Teacher:
    """Return the teacher that suits a model. Each kind takes the options that concern it."""
    name = path_of(model)
    if name and is_url(name):
        return _open_server(name, **server)
    if name and not model_args.encoding.get("option_layout") and needs_pipeline(name, model_args):
        return PipelineTeacher(name, model_args)
    if name and not model_args.encoding.get("option_layout") and needs_layout(name, model_args):
        refuse_foreign(name, model_args.hub)
        try:
            return LocalTeacher(_open_chat_model(name, model_args), all_or_none=True)
        except UnsupportedBackbone:  # the pipeline runs the model's own forward pass, which no layout need follow
            return PipelineTeacher(name, model_args)
    return LocalTeacher(Predictor.open(model, model_args))
