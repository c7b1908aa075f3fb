"""The groups of keywords that public functions share, and the frozen objects that carry them inward."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypedDict

from jev_dataset.errors import pick
from jev_dataset.reader import ReadingOptions

if TYPE_CHECKING:
    import torch


class HubOptions(TypedDict, total=False):
    """Where a model's files are, and whether its own code may run. They mean what they do in transformers."""

    revision: str | None
    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool | None
    subfolder: str | None
    trust_remote_code: bool | None


class LoadingOptions(HubOptions, total=False):
    """How to load a model's weights. They are fp32 unless `dtype` says otherwise."""

    dtype: "str | torch.dtype | None"
    attn_implementation: str | None


class EncodingOptions(TypedDict, total=False):
    """How records become tokens. `JevProcessor` describes each.

    Attributes:
        query_prompt, document_prompt: What a sentence encoder reads before a state, and before any other text.
    """

    option_layout: str | None
    max_len: int | None
    max_state: int | None
    max_option: int | None
    max_positions: int | None
    truncate: str | None
    on_overflow: str | None
    query_prompt: str | None
    document_prompt: str | None


class ModelOptions(LoadingOptions, EncodingOptions, total=False):
    """The keywords of every function that takes a `model`.

    Attributes:
        device: By default it is a GPU if there is one.
        token_budget: The tokens in one forward pass. The default suits the device.
        autocast: "bfloat16" or "float16", to multiply in 16 bits while the weights stay as they are.
        debias: With False, a question that the model has not learnt keeps its raw scores.
    """

    device: str | None
    token_budget: int | None
    debias: bool | None
    autocast: str | None


class ServerOptions(TypedDict, total=False):
    """The API that a server speaks, the name of the model to ask it for, and how many requests to make at a time."""

    api: str
    server_model: str | None
    concurrency: int


class AnsweringOptions(ReadingOptions, ModelOptions, total=False):
    """The keywords of a function that runs a model over data."""


class TeacherOptions(AnsweringOptions, ServerOptions, total=False):
    """The same, where a server may stand in for the model."""


class TokenizingOptions(ReadingOptions, HubOptions, EncodingOptions, total=False):
    """The keywords of a function that encodes data, and loads no weights.

    Attributes:
        tokenizer: For the backbone "tiny": "bytes", a name, or "bpe:SIZE[:BASE]", which is fitted on the data.
    """

    tokenizer: str | None


@dataclass(frozen=True)
class Hub:
    """The `HubOptions` of one call."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool | None = None
    subfolder: str | None = None
    trust_remote_code: bool | None = None

    @classmethod
    def of(cls, options: Mapping[str, object]) -> "Hub":
        return cls(**pick(HubOptions, options))

    def within(self, folder: str) -> "Hub":
        """Return the same for a folder of the repository."""
        return replace(self, subfolder="/".join(filter(None, [self.subfolder, folder])))

    def location(self) -> HubOptions:
        """Return the keywords that say where the files are."""
        return pick(HubOptions, vars(self) | {"trust_remote_code": None})

    def keywords(self) -> HubOptions:
        """Return the keywords for transformers, which would ask at the terminal about remote code if not told."""
        return {**self.location(), "trust_remote_code": bool(self.trust_remote_code)}


LOCAL = Hub()


@dataclass(frozen=True)
class Loading:
    """How to load a model. `weights` are further keywords for transformers' `from_pretrained`, such as `dtype`."""

    hub: Hub = LOCAL
    weights: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, options: Mapping[str, object]) -> "Loading":
        """Take the `LoadingOptions` among a function's keywords."""
        return cls.of_all(pick(LoadingOptions, options))

    @classmethod
    def of_all(cls, options: Mapping[str, object]) -> "Loading":
        """Take every keyword, and leave it to transformers to refuse one that it does not know."""
        return cls(Hub.of(options), {name: options[name] for name in options if name not in HubOptions.__annotations__})

    def at(self, revision: str | None) -> "Loading":
        """Return the same for another repository, whose model is at its top."""
        return replace(self, hub=replace(self.hub, revision=revision, subfolder=None))

    def keywords(self) -> dict[str, Any]:
        return {**pick(HubOptions, vars(self.hub)), **self.weights}


@dataclass(frozen=True)
class ModelArguments:
    """The `ModelOptions` of one call."""

    loading: Loading = Loading()
    encoding: EncodingOptions = field(default_factory=EncodingOptions)
    device: str | None = None
    token_budget: int | None = None
    debias: bool | None = None
    autocast: str | None = None

    @classmethod
    def of(cls, options: ModelOptions) -> "ModelArguments":
        choices = (options.get("device"), options.get("token_budget"), options.get("debias"), options.get("autocast"))
        return cls(Loading.of(options), pick(EncodingOptions, options), *choices)

    @property
    def hub(self) -> Hub:
        return self.loading.hub

    def within(self, folder: str) -> "ModelArguments":
        """Return the same for a model in a folder of the repository."""
        return replace(self, loading=replace(self.loading, hub=self.hub.within(folder)))

    def with_layout(self, layout: str | None) -> "ModelArguments":
        return replace(self, encoding=pick(EncodingOptions, {**self.encoding, "option_layout": layout}))

    def changes(self) -> list[str]:
        """Return the names of the options that would change a model. A token is also for the data."""
        given = {**self.loading.keywords(), **self.encoding, "token": None}
        given |= {"device": self.device, "autocast": self.autocast}
        return sorted(name for name, value in given.items() if value not in (None, False))
