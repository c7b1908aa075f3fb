"""The teacher for each kind of model."""

from typing import Any

from jev_dataset.errors import setting

from ...backbones.files import hub_options, refuse_unimported
from ...backbones.kinds import Kind, kind_of
from ...encoding.mapped import load_tokenizer
from ..loading import device_of
from ..opening import Model, open_model, path_of
from .base import LocalTeacher, Teacher
from .server import ServerTeacher


def open_teacher(model: Model, *, server_model: str | None = None, concurrency: int = 4, **options: Any) -> Teacher:
    """Each kind takes the options that concern it."""
    kind = (name := path_of(model)) and kind_of(name, **options)
    if name and kind is Kind.SERVER:
        return ServerTeacher(name, server_model, concurrency)
    if name and kind is Kind.LANGUAGE_MODEL and not options.get("option_layout"):
        refuse_unimported(name, **hub_options(**options))
        if not load_tokenizer(name, **hub_options(**options)).chat_template:
            advice = f"to ask it as a language model, give {setting('option_layout', 'likelihood')}"
            raise ValueError(
                f"{name} is neither a trained decision model, a sentence encoder, nor a chat model; {advice}"
            )
        dtype = "float32" if device_of(options.get("device")).type == "cpu" else "auto"
        as_chat = {"dtype": dtype, "on_overflow": "skip", **options, "option_layout": "letters"}
        return LocalTeacher(open_model(model, **as_chat), all_or_none=True)
    return LocalTeacher(open_model(model, **options))
