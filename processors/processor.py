"""`JevProcessor`: records in, sequences of token ids out."""

import copy
import inspect
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from operator import index
from typing import Any

import msgspec
import pyarrow as pa
from datasets import Dataset, Features
from transformers import PreTrainedTokenizerBase
from typing_extensions import Unpack

from jev_dataset.corpus.editing import MapOptions
from jev_dataset.errors import checks_keywords, setting
from jev_dataset.records.record import Split, Splits, damaged, in_parts
from jev_dataset.records.values import Json, JsonObject

from . import methods
from .artifacts.policy import Response
from .backbones import PROCESSOR_FILE, find_file, reading, refuse_foreign
from .encoding.assembly import Assembly, Settings, sequence_features
from .encoding.columns import RecordBatch, Rename, as_table, as_trained
from .encoding.identity import warn_of_twins
from .encoding.layout import MAX_OPTION, MAX_STATE
from .encoding.mapped import MappedProcessor, load_tokenizer, warning_of_losses
from .encoding.prompts import Prompt, prompt_of
from .encoding.spans import Markers
from .encoding.tokenizing import PlainText
from .options import EncodingOptions, Hub, HubOptions
from .traits import describe

_GENERAL = methods.general_layout()
_PREFIXES = {"query_prompt": "state_prefix", "document_prompt": "option_prefix"}


def _add_markers(tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> tuple[Markers, list[int]]:
    """Give the tokenizer the markers that it lacks. Returns all their ids, and the ids that are new."""
    known = tokenizer.get_vocab()
    if not prompt.marker_tokens:
        return Markers(*range(first := max(known.values()) + 1, first + len(Markers._fields))), []
    missing = [token for token in prompt.marker_tokens if token not in known]
    if missing:
        tokenizer.add_tokens(missing, special_tokens=True)
    markers = Markers(*tokenizer.convert_tokens_to_ids(list(prompt.marker_tokens)))
    return markers, tokenizer.convert_tokens_to_ids(missing)


def _layout_made_for(name: str, hub: Hub) -> str | None:
    layouts = ((layout, methods.method_of(layout).layout_class(layout)) for layout in methods.layout_names())
    return next((layout for layout, kind in layouts if kind.is_made_for(name, hub)), None)


class ProcessorOptions(HubOptions, EncodingOptions, total=False):
    """What may be chosen for a processor that comes from a backbone or from its files."""

    tokenizer: PreTrainedTokenizerBase
    two_way: bool
    prompt: Prompt


def _overrides(options: ProcessorOptions) -> dict[str, Any]:
    """Return the options that are arguments of `JevProcessor` itself."""
    others = {*HubOptions.__annotations__, *_PREFIXES}
    return {name: value for name, value in options.items() if name not in others}


class JevProcessor(MappedProcessor):
    """Encodes each state once, with its questions behind it.

        [bos] <state> state | <q> instructions <opt> option </opt> <opt> option </opt> <decide> | <q> ...

    Each sequence holds:
        input_ids: The tokens above. The markers in them give the sequence's whole structure.
        question_types: 0 for a choice, 1 for a score, 2 for a noul: `[0, 2]`.
        gold, teacher: Each option's probability, question after question: `[0, 1, 0, 0.8, 0.2]`. All zero for none.
        weights: Each question's `weight`: `[1, 1]`.
        question_ids: Each question's place in its record: `[0, 1]`.
        stats: Its `TokenStats`. `processed` is 1 in a record's first sequence, and 0 in those that continue it.
        jev_encoding: The format version.

    Args:
        tokenizer: Any transformers tokenizer. `processor.tokenizer` is a copy, with the markers if they are read.
        max_len: Tokens in a sequence. Further questions go to another sequence, which repeats the state.
        max_state, max_option: Longer states and options are cut, and counted.
        option_layout: How the backbone reads a record, which also decides the method. docs/methods.md lists them.
        max_positions: The backbone's position limit.
        truncate: The part of a long state to drop: "tail", "head" or "middle".
        on_overflow: "raise" or "skip" when a question does not fit even alone.
        two_way: Whether the backbone is an encoder. Only the collator's `return_mask` depends on it.
        prompt: The markers and the wording. By default it is the one that goes with the layout.

    >>> processor = processors.JevProcessor.from_backbone(backbone)
    >>> processor.encode_dataset(jev_dataset.load("data"))["train"][0]["question_types"]
    [0, 2, 1]
    """

    file_name = PROCESSOR_FILE
    renames: Sequence[Rename] = ()

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_len: int = 4096,
        max_state: int = MAX_STATE,
        max_option: int = MAX_OPTION,
        option_layout: str = _GENERAL,
        *,
        max_positions: int | None = None,
        truncate: str = "tail",
        on_overflow: str = "raise",
        two_way: bool = False,
        prompt: Prompt | None = None,
    ) -> None:
        self.settings = Settings(max_len, max_state, max_option, max_positions, option_layout, truncate, on_overflow)
        self.tokenizer = copy.deepcopy(tokenizer)
        self.layout = self.method.layout_class(option_layout)(self.tokenizer, prompt)
        self.prompt = self.layout.prompt
        self.two_way = two_way
        self.markers, self.new_markers = _add_markers(self.tokenizer, self.prompt)
        self.bos_token_id: int | None = self.tokenizer.bos_token_id if self.prompt.starts_with_bos else None
        self.pad_token_id = self.tokenizer.pad_token_id or 0  # nothing attends to padding, so any id serves

    @classmethod
    @checks_keywords
    def from_backbone(cls, name: str | os.PathLike[str], **options: Unpack[ProcessorOptions]) -> "JevProcessor":
        """Make a processor that suits a backbone, with its tokenizer and its position limit.

        A state gets at most three quarters of the positions, unless the layout has limits of its own. `options`
        override any setting, or are Hub options such as `revision` and `trust_remote_code`.
        """
        hub = Hub.of(options)
        overrides = _overrides(options)
        layout = overrides.pop("option_layout", None)
        refuse_foreign(name, hub, for_pointer=layout in (None, *methods.method_of(_GENERAL).layouts))
        two_way, takes_mask, limit = describe(os.fspath(name), hub)
        general = methods.general_layout(isolates_options=two_way and takes_mask)
        layout = layout or _layout_made_for(os.fspath(name), hub) or general
        tokenizer = overrides.pop("tokenizer", None)
        tokenizer = load_tokenizer(name, hub) if tokenizer is None else tokenizer
        defaults = methods.method_of(layout).layout_class(layout).settings_for(os.fspath(name), tokenizer, limit, hub)
        if prefixes := {_PREFIXES[key]: text for key, text in options.items() if key in _PREFIXES and text is not None}:
            if not hasattr(defaults.get("prompt"), "option_prefix"):
                raise ValueError(f"the {layout} layout takes no {' and no '.join(map(setting, _PREFIXES))}")
            defaults["prompt"] = replace(defaults["prompt"], **prefixes)
        return cls(
            tokenizer, **{"option_layout": layout, "max_positions": limit, "two_way": two_way, **defaults, **overrides}
        )

    @classmethod
    @checks_keywords
    def from_pretrained(cls, name: str | os.PathLike[str], **options: Unpack[ProcessorOptions]) -> "JevProcessor":
        """Return a saved processor. `options` override its settings, or are Hub options."""
        hub = Hub.of(options)
        overrides = _overrides(options)
        if given := [key for key in _PREFIXES if key in options]:
            raise ValueError(f"{name} keeps the prompts that it was trained with, so it takes no {setting(given[0])}")
        tokenizer, saved = cls._read(name, hub)
        with reading(str(find_file(name, cls.file_name, hub))):
            markers, new_markers = (list(map(index, saved.pop(key))) for key in ("markers", "new_markers"))
            renames = msgspec.convert(saved.pop("renames", []), list[Rename])
            if described := saved.get("prompt"):
                saved["prompt"] = prompt_of(described)
            inspect.signature(cls).bind(tokenizer, **saved)
        processor = cls(**{"tokenizer": tokenizer, **saved, **overrides})
        if list(processor.markers) != markers:
            raise ValueError(f"the tokenizer in {name} is not the one that this processor was saved with")
        vars(processor).update({"renames": renames} if renames else {})
        processor.new_markers = new_markers
        return processor

    @checks_keywords
    def encode_dataset(
        self,
        data: Splits,
        batch_size: int | None = None,
        *,
        keep: Sequence[str] = (),
        **map_options: Unpack[MapOptions],
    ) -> Splits:
        """Encode a `Dataset`, a stream, or a dict of either, and warn once with the totals of what did not fit.

        Args:
            keep: Columns of the records to carry along. With "source", `compute_metrics` gives figures by source.
            map_options: Those of `Dataset.map`.
        """
        keep = list(dict.fromkeys([keep] if isinstance(keep, str) else keep))
        encoded = warning_of_losses(self._map(data, batch_size, map_options, keep))
        records = data.get("train") if isinstance(data, dict) else data
        if isinstance(records, Dataset) and len(records):
            first = self.assemble(records.with_format("arrow")[:1])
            warn_of_twins(first.columns.questions.field("name").to_pylist(), first.question_tokens())
        return encoded

    def decode(self, prediction: object, records: Split | Iterable[Json], model: Any = None) -> list[Response]:
        """Return the responses that `Predictor` gives for `records`, from what `trainer.predict` returned for them.

        The records may have been packed, shuffled or shared among ranks. The answers follow the calibration of the
        model that made the predictions; give `model` only if that is no longer in memory.
        """
        from .inference.decoding import decode  # the one import against the flow, since this name belongs here

        return decode(prediction, records, self, model)

    def _saved_settings(self) -> dict[str, Any]:
        return {
            **asdict(self.settings),
            "two_way": self.two_way,
            "markers": self.markers,
            "new_markers": self.new_markers,
            **({"prompt": prompt} if (prompt := self.prompt_settings()) else {}),
            **({"renames": self.renames} if self.renames else {}),
        }

    def prompt_settings(self) -> JsonObject:
        """Return what describes the prompt, which is nothing for the default one."""
        settings = {name: value for name, value in vars(self.prompt).items() if not name.startswith("_")}
        return {} if type(self.prompt) is Prompt else {"name": self.prompt.name, **settings}

    @property
    def method(self) -> methods.Method:
        return methods.method_of(self.option_layout)

    @property
    def vocab_size(self) -> int:
        return max(self.plain.vocab_size, max(self.markers) + 1)

    @property
    def features(self) -> Features:  # type: ignore[override]
        return sequence_features(self.vocab_size)

    @property
    def option_layout(self) -> str:
        return self.settings.option_layout

    @property
    def embeddings_needed(self) -> int:
        """Return how many rows of the backbone's embedding table are read."""
        return self.vocab_size if self.layout.reads_markers else self.plain.text_size

    @property
    def plain(self) -> PlainText:
        if self._plain is None or not self._plain.follows(self.tokenizer):
            self._plain = PlainText(self.tokenizer, self.markers)
        return self._plain

    def assemble(self, batch: RecordBatch) -> Assembly:
        kind = self.method.assembly_class()
        try:
            columns = as_trained(as_table(batch), self.renames)
            return kind(columns, self.prompt, self.plain, self.markers, self.bos_token_id, self.layout, self.settings)
        except msgspec.DecodeError as error:
            raise damaged(f"a state, instructions or a description is no longer JSON text ({error})") from None

    def encode_batch(self, batch: RecordBatch, indices: list[int] | None = None) -> pa.Table:
        features = self.features
        tables = []
        first = indices[0] if indices else None
        for part in filter(len, in_parts([as_table(batch)])):
            tables.append(self.assemble(part).table(features, first))
            first = None if first is None else first + len(part)
        return pa.concat_tables(tables) if tables else features.arrow_schema.empty_table()
