"""`JevProcessor`: records in, sequences of token ids out."""

import copy
import os
from dataclasses import asdict
from typing import Any

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from jev_dataset.records.values import JsonObject

from ..backbones.config import describe
from ..backbones.files import HUB_OPTIONS
from ..layouts.markers import Markers
from ..layouts.options import ISOLATED, SEQUENTIAL, Layout
from ..layouts.prompts import DEFAULT_PROMPT, PROMPTS, Prompt
from ..tokenization.plain import PlainText
from .assembly import Assembly, sequence_features
from .columns import Columns, RecordBatch, as_table
from .mapped import MappedProcessor, load_tokenizer
from .settings import Settings

_MAX_STATE = 3072


def _add_markers(tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> tuple[Markers, list[int]]:
    """Give the tokenizer the markers that it lacks. Returns all their ids, and the ids that are new."""
    known = tokenizer.get_vocab()
    missing = [token for token in prompt.marker_tokens if token not in known]
    if missing:
        tokenizer.add_tokens(missing, special_tokens=True)
    markers = Markers(*tokenizer.convert_tokens_to_ids(list(prompt.marker_tokens)))
    return markers, tokenizer.convert_tokens_to_ids(missing)


class JevProcessor(MappedProcessor):
    """Encodes each state once, with its questions behind it.

        [bos] <state> state | <q> instructions <opt> option </opt> <opt> option </opt> <decide> | <q> ...

    Each sequence holds:
        input_ids: The tokens above. The markers in them give the sequence's whole structure.
        question_types: 0 for a choice, 1 for a score, 2 for a noul: `[0, 2]`.
        gold, teacher: Each option's probability, question after question: `[0, 1, 0, 0.8, 0.2]`. All zero for none.
        question_ids: Each question's place in its record: `[0, 1]`.
        stats: Its `TokenStats`. `processed` is 1 in a record's first sequence, and 0 in those that continue it.
        jev_encoding: The format version.

    Args:
        tokenizer: Any transformers tokenizer. `processor.tokenizer` is a copy that also has the five markers.
        max_len: Tokens in a sequence. Further questions go to another sequence, which repeats the state.
        max_state, max_option: Longer states and options are cut, and counted.
        option_layout: "sequential", or "isolated" for options that see neither each other nor their order.
        max_positions: The backbone's position limit.
        truncate: The part of a long state to drop: "tail", "head" or "middle".
        on_overflow: "raise" or "skip" when a question does not fit even alone.
        two_way: Whether the backbone is an encoder. Only the collator's `return_mask` depends on it.
        prompt: The markers and the wording. "k2-type" is the only one.

    >>> processor = processors.JevProcessor.from_backbone(backbone)
    >>> processor.encode_dataset(jev_dataset.load("data"))["train"][0]["question_types"]
    [0, 2, 1]
    """

    file_name = "jev_processor.json"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_len: int = 4096,
        max_state: int = _MAX_STATE,
        max_option: int = 128,
        option_layout: str = "sequential",
        *,
        max_positions: int | None = None,
        truncate: str = "tail",
        on_overflow: str = "raise",
        two_way: bool = False,
        prompt: str = DEFAULT_PROMPT.name,
    ) -> None:
        if prompt not in PROMPTS:
            raise ValueError(f"this release knows the prompts {', '.join(PROMPTS)}, and not {prompt!r}")
        self.prompt: Prompt = PROMPTS[prompt]
        self.settings = Settings(max_len, max_state, max_option, max_positions, option_layout, truncate, on_overflow)
        self.two_way = two_way
        self.tokenizer = copy.deepcopy(tokenizer)
        self.markers, self.new_markers = _add_markers(self.tokenizer, self.prompt)
        self.bos_token_id: int | None = self.tokenizer.bos_token_id if self.prompt.starts_with_bos else None
        self.pad_token_id = self.tokenizer.pad_token_id or 0  # nothing attends to padding, so any id serves
        self.vocab_size = max(self.tokenizer.get_vocab().values()) + 1
        self.features = sequence_features(self.vocab_size)

    @classmethod
    def from_backbone(cls, name: str | os.PathLike[str], **options: Any) -> "JevProcessor":
        """A processor that suits a backbone: its tokenizer and position limit, and isolated options on an encoder.

        A state gets at most three quarters of the positions. `options` override any setting, or are Hub options
        such as `revision` and `trust_remote_code`.
        """
        hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        two_way, takes_mask, limit = describe(os.fspath(name), **hub)
        defaults: dict[str, Any] = {
            "max_positions": limit,
            "two_way": two_way,
            "option_layout": (ISOLATED if two_way and takes_mask else SEQUENTIAL).name,
        }
        if limit is not None:
            defaults["max_state"] = min(_MAX_STATE, limit * 3 // 4)
        tokenizer = options.pop("tokenizer", None)
        return cls(load_tokenizer(name, **hub) if tokenizer is None else tokenizer, **{**defaults, **options})

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **options: Any) -> "JevProcessor":
        """A saved processor. `options` override its settings, or are Hub options."""
        hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        tokenizer, saved = cls._read(name, **hub)
        markers, new_markers = saved.pop("markers"), saved.pop("new_markers")
        processor = cls(tokenizer, **{**saved, **options})
        if list(processor.markers) != markers:
            raise ValueError(f"the tokenizer in {name} is not the one that this processor was saved with")
        processor.new_markers = new_markers
        return processor

    def _saved_settings(self) -> JsonObject:
        return {
            **asdict(self.settings),
            "two_way": self.two_way,
            "markers": self.markers,
            "new_markers": self.new_markers,
            **({} if self.prompt is DEFAULT_PROMPT else {"prompt": self.prompt.name}),
        }

    @property
    def option_layout(self) -> str:
        return self.settings.option_layout

    @property
    def layout(self) -> Layout:
        return self.settings.layout

    @property
    def plain(self) -> PlainText:
        if self._plain is None:
            self._plain = PlainText(self.tokenizer, self.markers)
        return self._plain

    def assemble(self, batch: RecordBatch) -> Assembly:
        return Assembly(
            Columns(as_table(batch)), self.prompt, self.plain, self.markers, self.bos_token_id, self.settings
        )

    def encode_batch(self, batch: RecordBatch, indices: list[int] | None = None) -> pa.Table:
        return self.assemble(batch).table(self.features, indices[0] if indices else None)
