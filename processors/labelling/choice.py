"""The teacher for each kind of model."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from jev_dataset.errors import setting
from jev_dataset.keywords import pick

from .. import methods
from ..backbones.errors import UnsupportedBackbone
from ..backbones.files import find_file
from ..backbones.foreign import DECISION_FILE, refuse_foreign
from ..backbones.kinds import is_url
from ..encoding.mapped import load_tokenizer
from ..inference.opening import path_of
from ..modeling.loading import parameter_count
from ..options import Loading, ModelArguments, ServerOptions, TeacherOptions
from ..predictor import Model, Predictor
from ..scorers.loading import device_of
from ..scorers.untrained import needs_layout
from .chat import ChatTeacher
from .decisions import DecisionsTeacher
from .pipeline import PipelineTeacher, needs_pipeline
from .remote import RemoteTeacher
from .server import ServerTeacher
from .teacher import LocalTeacher, Teacher

APIS: dict[str, type[RemoteTeacher]] = {"systemone": ServerTeacher, "chat": ChatTeacher, "decisions": DecisionsTeacher}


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
