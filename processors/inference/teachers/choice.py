"""The teacher for each kind of model."""

from typing import Any

from ...backbones.files import hub_options, refuse_unimported
from ...backbones.kinds import Kind, kind_of
from ..opening import Model, open_model, path_of
from .base import LocalTeacher, Teacher
from .chat import ChatTeacher
from .server import ServerTeacher

_OF_CHAT = ("device", "revision", "trust_remote_code", "dtype", "attn_implementation", "token")


def open_teacher(model: Model, *, server_model: str | None = None, concurrency: int = 4, **options: Any) -> Teacher:
    """Each kind takes the options that concern it."""
    kind = (name := path_of(model)) and kind_of(name, **options)
    if name and kind is Kind.SERVER:
        return ServerTeacher(name, server_model, concurrency)
    if name and kind is Kind.LANGUAGE_MODEL:
        refuse_unimported(name, **hub_options(**options))
        return ChatTeacher(name, **{key: options[key] for key in _OF_CHAT if options.get(key) is not None})
    return LocalTeacher(open_model(model, **options))
