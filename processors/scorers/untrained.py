"""The layout in which a backbone answers as it is."""

import os
from collections.abc import Sequence

from jev_dataset.io.outputs import PathLike

from .. import methods
from ..backbones.kinds import Kind, kind_of
from ..options import ModelArguments


def own_layout(name: str, kind: Kind, model_args: ModelArguments) -> str | None:
    """Return the layout in which an untrained backbone answers where the user names none, if it has one."""
    for layout in methods.layout_names():
        if methods.method_of(layout).layout_class(layout).suits_untrained(name, kind, model_args):
            return layout
    return None


def needs_layout(name: PathLike, model_args: ModelArguments) -> bool:
    """Tell whether `name` is a plain language model, which may be asked in several layouts."""
    kind = kind_of(name, model_args.hub)
    return kind is Kind.LANGUAGE_MODEL and own_layout(os.fspath(name), kind, model_args) is None


def for_members(models: Sequence[object], model_args: ModelArguments) -> list[ModelArguments]:
    """Return how to open each of several models. A layout is for the plain language models among them, if any is."""
    plain = [isinstance(model, str | os.PathLike) and needs_layout(model, model_args) for model in models]
    return [model_args.with_layout(None) if any(plain) and not is_plain else model_args for is_plain in plain]
