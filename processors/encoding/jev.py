"""`JevProcessor`: records in, rows of token ids out."""

import copy
import os
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from .. import backbones
from ..markers import add_markers
from ..tokenization.plain import PlainText
from .assembly import Assembly, row_features
from .columns import Columns, as_table
from .mapped import MappedProcessor, load_tokenizer
from .settings import Settings

_MAX_STATE = 3072


class JevProcessor(MappedProcessor):
    """Encodes each state once, with its questions behind it.

        [bos] <state> state | <q> instructions <opt> option </opt> <opt> option </opt> <decide> | <q> ...

    Each encoded row holds:
        input_ids: The tokens above. The markers in them give the row's whole structure.
        question_types: 0 for a choice, 1 for a score, 2 for a noul: `[0, 2]`.
        gold, teacher: Each option's probability, question after question: `[0, 1, 0, 0.8, 0.2]`. All zero for none.
        question_ids: Each question's place in its record: `[0, 1]`.
        stats: The row's `TokenStats`. `processed` is 1 in a record's first row, and 0 in the rows that continue it.
        jev_encoding: The format version.

    Args:
        tokenizer: Any transformers tokenizer. `processor.tokenizer` is a copy that also has the five markers.
        max_len: Tokens in a row. Further questions go to another row, which repeats the state.
        max_state, max_option: Longer states and options are cut, and counted.
        option_layout: "sequential", or "isolated" for options that see neither each other nor their order.
        max_positions: The backbone's position limit.
        truncate: The part of a long state to drop: "tail", "head" or "middle".
        on_overflow: "raise" or "skip" when a question does not fit even alone.
        two_way: Whether the backbone is an encoder. Only the collator's `return_mask` depends on it.
    """

    file_name = "jev_processor.json"

    def __init__(
        self,
        tokenizer: Any,
        max_len: int = 4096,
        max_state: int = _MAX_STATE,
        max_option: int = 128,
        option_layout: str = "sequential",
        *,
        max_positions: int | None = None,
        truncate: str = "tail",
        on_overflow: str = "raise",
        two_way: bool = False,
    ) -> None:
        self.settings = Settings(max_len, max_state, max_option, max_positions, option_layout, truncate, on_overflow)
        self.two_way = two_way
        self.tokenizer = copy.deepcopy(tokenizer)
        self.markers, self.new_markers = add_markers(self.tokenizer)
        self.bos_token_id = self.tokenizer.bos_token_id
        self.pad_token_id = self.tokenizer.pad_token_id or 0  # nothing attends to padding, so any id serves
        self.vocab_size = max(self.tokenizer.get_vocab().values()) + 1
        self.features = row_features(self.vocab_size)

    @classmethod
    def from_backbone(cls, name: str | os.PathLike[str], **options: Any) -> "JevProcessor":
        """A processor that suits a backbone: its tokenizer and position limit, and isolated options on an encoder.

        A state gets at most three quarters of the positions. `options` override any setting, or are Hub options
        such as `revision` and `trust_remote_code`.
        """
        hub = {key: options.pop(key) for key in backbones.HUB_OPTIONS if key in options}
        two_way, maskable, limit = backbones.describe(os.fspath(name), **hub)
        defaults = {
            "max_positions": limit,
            "two_way": two_way,
            "option_layout": "isolated" if two_way and maskable else "sequential",
        }
        if limit is not None:
            defaults["max_state"] = min(_MAX_STATE, limit * 3 // 4)
        tokenizer = options.pop("tokenizer", None)
        return cls(load_tokenizer(name, **hub) if tokenizer is None else tokenizer, **{**defaults, **options})

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **options: Any) -> "JevProcessor":
        """A saved processor. `options` override its settings, or are Hub options."""
        hub = {key: options.pop(key) for key in backbones.HUB_OPTIONS if key in options}
        tokenizer, saved = cls._read(name, hub)
        markers, new_markers = saved.pop("markers"), saved.pop("new_markers")
        processor = cls(tokenizer, **{**saved, **options})
        if list(processor.markers) != markers:
            raise ValueError(f"the tokenizer in {name} is not the one that this processor was saved with")
        processor.new_markers = new_markers
        return processor

    def _saved_settings(self) -> dict[str, Any]:
        return {
            **asdict(self.settings),
            "two_way": self.two_way,
            "markers": self.markers,
            "new_markers": self.new_markers,
        }

    @property
    def option_layout(self) -> str:
        return self.settings.option_layout

    @property
    def plain(self) -> PlainText:
        if self._plain is None:
            self._plain = PlainText(self.tokenizer, self.markers)
        return self._plain

    def assemble(self, batch: Any) -> Assembly:
        return Assembly(Columns(as_table(batch)), self.plain, self.markers, self.bos_token_id, self.settings)

    def encode_batch(self, batch: Any, indices: list[int] | None = None) -> pa.Table:
        return self.assemble(batch).table(self.features, indices[0] if indices else None)
