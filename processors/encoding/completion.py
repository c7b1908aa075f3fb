"""`CompletionProcessor`: context/completion pairs for a causal language model."""

import os
from collections.abc import Mapping, Sequence

import datasets
import numpy as np
import pyarrow as pa
from datasets import Features, List, Value
from transformers import PreTrainedTokenizerBase
from typing_extensions import Unpack

from jev_dataset import JevError
from jev_dataset.errors import checks_keywords, show
from jev_dataset.records.record import Splits
from jev_dataset.records.values import Json, JsonObject, check_value

from ..options import Hub, HubOptions
from .assembly import ENCODING_VERSION
from .columns import RecordBatch
from .mapped import MappedProcessor
from .spans import IGNORE
from .stats import STATS_FEATURE, TokenStats
from .tokenizing import PlainText

_COLUMNS = {
    "labels": {"input_ids": List(Value("int32")), "labels": List(Value("int32"))},
    "stacked": {"data": List(List(Value("int32")))},
}


def _as_ids(given: Json | np.ndarray, field: str) -> list[int]:
    ids = getattr(given, "tolist", lambda: given)()
    if not isinstance(ids, list | tuple) or not all(type(token) is int and 0 <= token < 1 << 31 for token in ids):
        raise JevError(f"{field} is neither text nor token ids", show(given))
    return list(ids)


def _add_to_first(table: pa.Table, indices: list[int], extra: dict[str, int]) -> pa.Table:
    if indices[0]:
        return table
    stats = [counters or {} for counters in table["stats"].to_pylist()]
    stats[0] = vars(TokenStats(**stats[0]) + TokenStats(**extra))
    return table.set_column(table.column_names.index("stats"), "stats", pa.array(stats, table["stats"].type))


class CompletionProcessor(MappedProcessor):
    """Encodes rows with a `context` and a `completion`, each as token ids or as text. Only the completion is a target.

    For the context `[5, 6]`, the completion `[7, 8]` and a `max_len` of 5, a sequence holds `stats`, and by `layout`:

        "labels"   input_ids [5, 6, 7, 8], labels [-100, -100, 7, 8]       for AutoModelForCausalLM and Trainer
        "stacked"  data [[5, 6, 7, 0, 0], [0, 1, 1, 0, 0], [6, 7, 8, 0, 0]]   inputs, loss mask, shifted labels

    No sequence is longer than `max_len`, so a stacked sequence, which drops the last input, holds one token more.

    Args:
        tokenizer: Needed for text, and for an empty context, which becomes its bos token.
        on_overflow: "discard" a pair that is too long, or "cut" the context's start and then the completion's end.
        add_eos: End each completion that is given as text with the eos token.

    >>> processors.CompletionProcessor(max_len=5).encode([5, 6], [7, 8])[0].tolist()
    [[[5, 6, 7, 0, 0], [0, 1, 1, 0, 0], [6, 7, 8, 0, 0]]]
    """

    file_name = "completion_processor.json"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase = None,
        max_len: int = 1024,
        *,
        layout: str = "labels",
        on_overflow: str = "discard",
        add_eos: bool = False,
    ) -> None:
        if layout not in _COLUMNS:
            raise ValueError(f"layout must be 'labels' or 'stacked', not {layout!r}")
        if on_overflow not in ("discard", "cut"):
            raise ValueError(f"on_overflow must be 'discard' or 'cut', not {on_overflow!r}")
        if max_len < (shortest := 1 if layout == "stacked" else 2):
            raise ValueError(f"max_len must be at least {shortest}, not {max_len}")
        if add_eos and getattr(tokenizer, "eos_token_id", None) is None:
            raise ValueError("add_eos needs a tokenizer with an eos token")
        self.tokenizer = tokenizer
        self.max_len = max_len
        self.layout = layout
        self.on_overflow = on_overflow
        self.add_eos = add_eos
        self.features = Features({**_COLUMNS[layout], "stats": STATS_FEATURE, "jev_encoding": Value("int8")})

    @classmethod
    @checks_keywords
    def from_pretrained(cls, name: str | os.PathLike[str], **hub: Unpack[HubOptions]) -> "CompletionProcessor":
        tokenizer, saved = cls._read(name, Hub.of(hub))
        return cls(tokenizer, **saved)

    def _saved_settings(self) -> JsonObject:
        return {name: getattr(self, name) for name in ("max_len", "layout", "on_overflow", "add_eos")}

    def _tokenized(self, values: list[Json]) -> dict[str, list[int]]:
        texts = list({value: None for value in values if isinstance(value, str)})
        if not texts:
            return {}
        if self.tokenizer is None:
            raise JevError("text needs a tokenizer", f"{show(texts[0])}; pass one to CompletionProcessor")
        check_value(texts)
        if self._plain is None or not self._plain.follows(self.tokenizer):
            self._plain = PlainText(self.tokenizer)
        ids, lengths = self._plain(texts)
        return {text: part.tolist() for text, part in zip(texts, np.split(ids, np.cumsum(lengths)[:-1]))}

    def _pair(
        self, given: tuple[Json, Json], known: dict[str, list[int]], stacked: bool
    ) -> tuple[list[int], list[int], TokenStats]:
        """Return the context and the completion as they fit; both empty if the pair is discarded."""
        context, completion = (
            known[value] if isinstance(value, str) else _as_ids(value, field)
            for value, field in zip(given, ("context", "completion"))
        )
        if self.add_eos and isinstance(given[1], str):
            completion = [*completion, self.tokenizer.eos_token_id]
        if not completion:
            raise JevError("empty completion", "there is nothing to learn from it")
        if not context:
            if getattr(self.tokenizer, "bos_token_id", None) is None:
                raise JevError(
                    "empty context", "nothing would predict the first token; use a tokenizer with a bos token"
                )
            context = [self.tokenizer.bos_token_id]
        text = "".join(value for value in given if isinstance(value, str))
        counts = {"processed": 1, "raw_chars_count": len(text), "raw_bytes_count": len(text.encode())}
        counts.update(
            normalized_chars_count=counts["raw_chars_count"], normalized_bytes_count=counts["raw_bytes_count"]
        )
        room = self.max_len + stacked
        if (excess := len(context) + len(completion) - room) > 0:
            if self.on_overflow == "discard":
                return [], [], TokenStats(discarded=1, **counts)
            context = context[min(excess, len(context) - 1) :]
            completion = completion[: room - len(context)]
            counts.update(cut_texts=1, cut_tokens=excess)
        used = len(context) + len(completion) - stacked
        size = self.max_len if stacked else used
        counts.update(num_tokens=size, num_pad_tokens=size - used, loss_valid_tokens=len(completion))
        return context, completion, TokenStats(successful=1, num_masked_tokens=size - len(completion), **counts)

    def _stacked(self, context: list[int], completion: list[int]) -> np.ndarray:
        ids = context + completion
        array = np.zeros((3, self.max_len), np.int64)
        if ids:
            array[0, : len(ids) - 1] = ids[:-1]
            array[2, : len(ids) - 1] = ids[1:]
            array[1, len(context) - 1 : len(ids) - 1] = 1
        return array

    def encode(self, context: Json, completion: Json) -> tuple[np.ndarray, TokenStats]:
        """Encode one pair as a stacked `[1, 3, max_len]` array (`[0, 3, max_len]` if discarded), and its counts."""
        inputs, targets, stats = self._pair((context, completion), self._tokenized([context, completion]), True)
        return self._stacked(inputs, targets)[None][: stats.successful], stats

    def encode_batch(self, batch: RecordBatch, indices: list[int] | None = None) -> pa.Table:
        """Encode a batch of pairs.

        A discarded pair's counts go to a neighbour. If none is left, a sequence with no target holds them.
        """
        columns = batch.to_pydict() if isinstance(batch, pa.Table) else batch
        if "context" not in columns or "completion" not in columns:
            raise JevError("no context or no completion", f"the columns are {show(list(columns))}")
        pairs = list(zip(columns["context"], columns["completion"]))
        known = self._tokenized([value for pair in pairs for value in pair])
        kept = []
        lost = TokenStats()
        for number, pair in enumerate(pairs, indices[0] if indices else 0):
            try:
                encoded = self._pair(pair, known, self.layout == "stacked")
            except JevError as error:
                raise error.at(f"record {number + 1}" + ("" if indices else " of a batch")) from None
            if encoded[2].successful:
                kept.append(encoded)
            else:
                lost += encoded[2]
        kept = kept or [([], [], TokenStats())]
        kept[0] = (*kept[0][:2], kept[0][2] + lost)
        sequences = []
        for context, completion, stats in kept:
            if self.layout == "stacked":
                sequence = {"data": self._stacked(context, completion).tolist()}
            else:
                sequence = {
                    "input_ids": context + completion or [0],
                    "labels": [IGNORE] * max(1, len(context)) + completion,
                }
            sequences.append({**sequence, "stats": vars(stats), "jev_encoding": ENCODING_VERSION})
        return pa.Table.from_pylist(sequences, self.features.arrow_schema)

    def _map(
        self, data: Splits, batch_size: int | None, options: Mapping[str, object], keep: Sequence[str] = ()
    ) -> Splits:
        """Encode a data set.

        Stored sequences lose the ones that only hold counts; the first real sequence takes those over.
        """
        encoded = super()._map(data, batch_size, options)
        if not isinstance(encoded, datasets.Dataset):
            return encoded
        real = encoded.data.column("stats").combine_chunks().field("successful").to_numpy() > 0
        if real.all() or not real.any():
            return encoded
        extra = {"extra": vars(TokenStats.of(encoded.select(np.flatnonzero(~real))))}
        sequences = encoded.select(np.flatnonzero(real)).with_format("arrow")
        return sequences.map(_add_to_first, batched=True, with_indices=True, fn_kwargs=extra).with_format(None)
