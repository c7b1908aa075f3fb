"""Which kind of model a name stands for."""

from typing import Any

from ...backbones.files import find_file, hub_options, refuse_unimported
from ...backbones.sentences import is_sentence_encoder
from ...encoding.jev import JevProcessor
from ..opening import Model, open_model, path_of
from ..predictor import Predictor
from .base import Teacher
from .chat import ChatTeacher
from .server import ServerTeacher

_OF_CHAT = ("device", "revision", "trust_remote_code", "dtype", "attn_implementation", "token")


def is_url(name: str | None) -> bool:
    return name is not None and name.lower().startswith(("http://", "https://"))


def _is_foreign(name: str, **hub: Any) -> bool:
    if find_file(name, JevProcessor.file_name, **hub) or is_sentence_encoder(name, **hub):
        return False
    refuse_unimported(name, **hub)
    return find_file(name, "config.json", **hub) is not None


def open_any(
    model: Model, *, server_model: str | None = None, concurrency: int = 4, **options: Any
) -> Predictor | Teacher:
    """A model of ours, a server, or a chat model. Each takes the options that concern it."""
    name = path_of(model)
    if name and is_url(name):
        return ServerTeacher(name, server_model, concurrency)
    if name and _is_foreign(name, **hub_options(**options)):
        return ChatTeacher(name, **{key: options[key] for key in _OF_CHAT if options.get(key) is not None})
    return open_model(model, **options)
