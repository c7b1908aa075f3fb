"""The teacher for each kind of model."""

import os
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
from ..options import Loading, Opening, ServerOptions, TeacherOptions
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
_ENOUGH_FOR_LETTERS = 1_500_000_000  # parameters; much smaller models cannot connect a letter with an option


def refuse_unused(models: Sequence[Model], options: TeacherOptions) -> None:
    """Refuse an option that none of the models would read."""
    names = list(map(path_of, models))
    is_server = [bool(name and is_url(name)) for name in names]
    if not any(is_server) and (unused := list(pick(ServerOptions, options))):
        raise ValueError(f"{setting(unused[0])} is for a server, and no URL was given")
    opening = Opening.of(options)
    unused = (
        opening.changes() + ["token_budget"] * bool(opening.token_budget) + ["debias"] * (opening.debias is not None)
    )
    if unused and all(served or (name and os.path.isfile(name)) for name, served in zip(names, is_server)):
        raise ValueError(f"{setting(unused[0])} is for a model, and not for a server or saved responses")


def _open_chat_model(name: str, opening: Opening) -> Predictor:
    """Open a chat model in the layout that suits its size. One with a `decision.json` was made for letters."""
    if not load_tokenizer(name, opening.hub).chat_template:
        advice = f"to ask it as a language model, give {setting('option_layout', methods.LANGUAGE_MODEL)}"
        kinds = "a trained decision model, an NLI model, a sentence encoder, nor a chat model"
        raise ValueError(f"{name} is neither {kinds}; {advice}")
    dtype = "float32" if device_of(opening.device).type == "cpu" else "auto"
    loading = Loading(opening.hub, {"dtype": dtype, **opening.loading.weights})
    opening = replace(opening, loading=loading, encoding={"on_overflow": "skip", **opening.encoding})
    if parameter_count(name, opening.hub) < _ENOUGH_FOR_LETTERS and not find_file(name, DECISION_FILE, opening.hub):
        with suppress(UnsupportedBackbone):  # a backbone that cannot isolate options has only letters
            return Predictor.open(name, opening.with_layout(methods.LANGUAGE_MODEL))
    return Predictor.open(name, opening.with_layout(methods.CHAT_MODEL))


def _open_server(url: str, api: str = "systemone", server_model: str | None = None, concurrency: int = 4) -> Teacher:
    if api not in APIS:
        raise ValueError(f"{setting('api')} is one of {', '.join(APIS)}, not {api!r}")
    return APIS[api](url, server_model, concurrency)


def open_teacher(model: Model, opening: Opening, server: ServerOptions) -> Teacher:
    """Return the teacher that suits a model. Each kind takes the options that concern it."""
    name = path_of(model)
    if name and is_url(name):
        return _open_server(name, **server)
    if name and not opening.encoding.get("option_layout") and needs_pipeline(name, opening):
        return PipelineTeacher(name, opening)
    if name and not opening.encoding.get("option_layout") and needs_layout(name, opening):
        refuse_foreign(name, opening.hub)
        try:
            return LocalTeacher(_open_chat_model(name, opening), all_or_none=True)
        except UnsupportedBackbone:  # the pipeline runs the model's own forward pass, which no layout need follow
            return PipelineTeacher(name, opening)
    return LocalTeacher(Predictor.open(model, opening))
