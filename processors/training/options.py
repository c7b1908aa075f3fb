"""The options of `train` that are its own. Each gives its keyword, flag and help, so this imports nothing heavy."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., object])


def _option(default: object, value: str, about: str) -> Any:
    """Declare an option. `value` is what its flag's value is called, which also says how that is read."""
    return field(default=default, metadata={"value": value, "help": about})


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """None asks for a default."""

    backbone: str | None = _option(None, "NAME", "a Hub id or a folder, or `tiny` for a small decoder from scratch")
    init_from: str | None = _option(None, "MODEL", "continue from a trained decision model")
    example: bool = _option(False, "", "train on the small synthetic data set that ships with the package")
    error_rate: float | None = _option(None, "SHARE", "store safe thresholds at this rate (default for a table: 0.05)")
    unfamiliar_rate: float | None = _option(None, "SHARE", "of ordinary texts to review as unfamiliar (default: 0.05)")
    eval_split: str | None = _option(None, "SPLIT", "the split of the closing table; `validation` leaves test unread")
    early_stopping: int | None = _option(None, "N", "stop after N validations with no gain, and keep the best")
    freeze_backbone: bool = _option(False, "", "fit the head alone; on a bi-encoder that takes one pass")
    lora_rank: int | None = _option(None, "N", "train only a LoRA adapter of this rank, the head and the markers")
    head_learning_rate: float | None = _option(None, "RATE", "default: ten times the backbone's, at most 1e-3")
    dropout: float = _option(0.0, "SHARE", "the backbone's dropout in this run (default: 0)")
    drop_tokens: float | None = _option(None, "SHARE", "leave out this share of each state's tokens in training")
    teacher_mix: float | None = _option(None, "SHARE", "the label's share of a target; the rest is the teacher's")
    class_weight: str | None = _option(None, "balanced", "let each class count alike in the loss, however rare it is")
    max_options: int | None = _option(None, "N", "train each choice on a fresh sample of N options")
    shuffle_options: bool = _option(True, "", "show the options in a new order each epoch")
    packing: bool = _option(True, "", "join sequences into packs; without that a batch has 8 sequences")
    token_budget: int | None = _option(None, "N", "tokens in a pack (default: by data and device)")
    streaming: bool = _option(False, "", "read the training data on demand, which needs a number of steps")
    shuffle_buffer: int | None = _option(None, "N", "records of a stream to shuffle (default: 10000)")


def with_run_options(function: Function) -> Function:
    """Show the options in the signature and the docstring of a function that takes them as `**settings`."""
    signature = inspect.signature(function)
    *named, settings = signature.parameters.values()
    options = [option for option in fields(RunOptions) if option.name not in signature.parameters]
    keywords = [inspect.signature(RunOptions).parameters[option.name] for option in options]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords, settings])
    listed = "".join(f"        {option.name}: {option.metadata['help']}\n" for option in options)
    function.__doc__ = (function.__doc__ or "").replace("\n    Returns:", f"{listed}\n    Returns:")
    return function
