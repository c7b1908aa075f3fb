"""`JevCollator`: sequences in, `[B, L]` tensors out."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import msgspec
import numpy as np
import torch
from transformers import PreTrainedModel as Model
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.errors import setting

from . import ragged
from .artifacts.states import UNKNOWN
from .attention.masks import dense_mask, structure_of
from .encoding import batching
from .encoding.batching import spelled_sources
from .encoding.identity import token_keys
from .encoding.spans import IGNORE, Spans, find_spans
from .processor import JevProcessor

Batch = dict[str, torch.Tensor]
EncodedRow = Mapping[str, Any]
_DTYPES = dict.fromkeys(("targets", "weights", "class_weights"), np.float32) | {
    "source_names": np.int32,
    "asked": np.uint8,
}
_OWN_INDEX = ("part_start", "last_viewer", "decide_index")


def refuse_label_smoothing(arguments: TrainingArguments) -> None:
    if arguments.label_smoothing_factor:
        name = setting("label_smoothing_factor")
        raise ValueError(f"{name} would replace the loss with one over tokens; use `soft` labels")


class JevCollator(TrainerCallback):
    """Pads sequences or packs into a batch, and chooses their option order and targets.

    These tensors are `[B, L]`. For `<state> a <q> b <opt> c </opt> <opt> d </opt> <decide>`, where d is right:

        input_ids      the tokens
        position_ids   0  1  2  3  4  5  6  7  8  9  10   they restart behind the state for each question
        targets        0  0  0  0  0  0  0  0  0  1  0    each option's probability, at its </opt>
        option_index   .  .  .  .  .  .  0  .  .  1  .    at each </opt>, the option's place in the sequence
        question_types .  .  .  .  .  .  .  .  .  .  0    at each <decide>, the question's type
        state_digests  0  0  0  0  0  0  0  0  0  0  h    at a labelled question's <decide>, its state's hash
        weights        0  0  0  0  0  0  0  0  0  0  1    at each <decide>, the question's weight
        part_start     0  0  2  2  2  2  2  2  2  2  2    these three say who sees whom; see `encoding.rule`
        last_viewer    10 10 10 10 10 10 10 10 10 10 10
        decide_index   0  1  10 10 10 10 10 10 10 10 10   (a dot is -100)

    A layout whose backbone reads no markers puts other tokens in their place, and may add tensors of its own.
    `question_keys`, `question_digests`, and `source` with `source_names` if it was kept, tie outputs to records.
    `labels` has an entry for each question, which is its likeliest option or -100, since `Trainer` keeps all the
    labels of an evaluation. `asked` tells the model what it is trained on, and `augmented` marks a changed sequence.
    A batch that was left as it is for evaluation has `held_back` in its place.

    Pass it in `callbacks` too. It then shuffles, samples and mixes only while a `Trainer` has the model in training
    mode, draws anew in each epoch, and keeps the model's record of its training whole on several ranks and after a
    resume.

    Args:
        shuffle_options: Show the options of choices and nouls in a new order each epoch.
        teacher_mix: α in `α·gold + (1 − α)·teacher`. A question with only one of the two trains on that one.
        return_mask: Add `attention_mask`, boolean `[B, 1, L, L]` with True for "may attend".
        max_options: Show a choice's right options and a fresh sample of wrong ones, this many in all.
        drop_tokens: Leave out this share of each state's tokens, drawn anew each epoch, against overfitting.
        pad_to_multiple_of: Round each tensor's length up, for kernels that want static shapes.
        seed: With the epoch and a sequence's tokens it decides every draw, so a resumed run draws the same.

    >>> processor = processors.JevProcessor(processors.ByteTokenizer())
    >>> encoded = processor.encode_dataset(jev_dataset.load("data"))["train"]
    >>> batch = processors.JevCollator(processor)([encoded[0], encoded[1]])
    >>> (batch["labels"] != -100).sum(1).tolist()
    [3, 3]
    """

    def __init__(
        self,
        processor: JevProcessor,
        shuffle_options: bool = False,
        teacher_mix: float | None = None,
        return_mask: bool = False,
        *,
        max_options: int | None = None,
        drop_tokens: float = 0.0,
        pad_to_multiple_of: int = 1,
        seed: int = 0,
    ) -> None:
        if teacher_mix is not None and not 0 <= teacher_mix <= 1:
            raise ValueError(f"teacher_mix must be between 0 and 1, not {teacher_mix}")
        if max_options is not None and max_options < 2:
            raise ValueError(f"max_options must be at least 2, not {max_options}")
        if not 0 <= drop_tokens < 1:
            raise ValueError(f"{setting('drop_tokens')} must be at least 0 and below 1, not {drop_tokens}")
        self.processor = processor
        self.shuffle_options = shuffle_options
        self.teacher_mix = teacher_mix
        self.return_mask = return_mask
        self.max_options = max_options
        self.drop_tokens = drop_tokens
        self.pad_to_multiple_of = pad_to_multiple_of
        self.seed = seed
        self._epoch = torch.tensor(-1).share_memory_()  # shared, so that persistent workers see it change
        self._is_callback = False
        self._in_training: torch.nn.Module | None = None  # the model, while a `Trainer` trains it

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def on_init_end(self, args: TrainingArguments, *_: object, **__: object) -> None:
        refuse_label_smoothing(args)
        self._is_callback = True

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, model: Model, **__: object
    ) -> None:
        self.on_init_end(args)  # `add_callback` may have come after that
        self._in_training = model
        if recorder := getattr(model, "recorder", None):
            recorder.begin(args, state)

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.set_epoch(int(state.epoch or 0))
        self.on_evaluate()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if (control.should_save or control.should_evaluate) and hasattr(self._in_training, "recorder"):
            cast(Model, self._in_training).recorder.share()

    on_epoch_end = on_step_end

    def on_evaluate(self, *_: object, **__: object) -> None:
        if self._in_training is not None:
            self._in_training.train()  # Trainer does this too, but only after it has fetched the next batches

    on_predict = on_evaluate

    def on_train_end(self, *_: object, model: Model, **__: object) -> None:
        self._in_training = None
        if recorder := getattr(model, "recorder", None):
            recorder.end()

    def _training(self) -> bool:
        """Tell whether the batch is for training. A collator that is no callback takes every batch to be."""
        return not self._is_callback or (self._in_training is not None and self._in_training.training)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a loader's worker, which serves training or evaluation for all its life."""
        return {**vars(self), "_in_training": None, "_is_callback": not self._training()}

    def _targets(self, row: EncodedRow, counts: np.ndarray, mix: bool) -> np.ndarray:
        gold = np.asarray(row["gold"], np.float64)
        alpha = np.full(len(counts), np.nan if self.teacher_mix is None else self.teacher_mix)
        if row.get("teacher_mix") is not None:
            of_source = np.asarray(row["teacher_mix"], np.float64)
            alpha = np.where(np.isnan(of_source), alpha, of_source)
        if not mix or np.isnan(alpha).all():
            return gold
        teacher = np.asarray(row["teacher"], np.float64)
        taught = (ragged.sums(teacher, counts) > 0) & ~np.isnan(alpha)
        share = np.repeat(np.where(taught, alpha * (ragged.sums(gold, counts) > 0), 1), counts)
        return share * gold + (1 - share) * teacher

    def _order(
        self, counts: np.ndarray, kinds: np.ndarray, targets: np.ndarray, entropy: list[int]
    ) -> np.ndarray | None:
        """Return the options to show, in order, or None for all of them as they were encoded."""
        if not (self.shuffle_options or self.max_options):
            return None
        rng = np.random.default_rng(entropy)
        order = (
            batching.shuffled(counts, self.processor.layout.reorders(kinds), rng)
            if self.shuffle_options
            else np.arange(len(targets))
        )
        if self.max_options:
            order = order[batching.sampled(counts, kinds, targets, self.max_options, rng.random(len(targets)))[order]]
        return order

    def _thinned(self, ids: np.ndarray, spans: Spans, entropy: list[int]) -> np.ndarray:
        """Return `ids` without some of the states' tokens. A state keeps its prefix, and at least one token."""
        prefix = self.processor.plain([self.processor.prompt.state_prefix.rstrip()])[1][0]
        starts = spans.records + (self.processor.bos_token_id is not None) + 1 + prefix
        bounds = np.sort(np.concatenate([spans.records, spans.questions, [len(ids)]]))
        sizes = np.maximum(0, bounds[np.searchsorted(bounds, spans.records, "right")] - starts)
        dropped = np.random.default_rng([*entropy, 1]).random(sizes.sum()) < self.drop_tokens
        dropped &= np.repeat(ragged.sums(dropped, sizes) < sizes, sizes)
        return np.delete(ids, ragged.ranges(starts, sizes)[dropped])

    def _arrays(self, row: EncodedRow, ids: np.ndarray, salt: int, is_training: bool) -> dict[str, np.ndarray]:
        markers = self.processor.markers
        has_bos = self.processor.bos_token_id is not None
        spans = find_spans(ids, markers, has_bos)
        kinds = np.asarray(row["question_types"], np.int8)
        targets = self._targets(row, spans.option_counts, is_training)
        encoded = ids
        is_mixed = not np.array_equal(targets, row["gold"])
        entropy = [self.seed, salt, zlib.crc32(ids.tobytes())]
        keys, digests = token_keys(ids, spans, kinds)
        if self.drop_tokens and is_training:
            ids = self._thinned(ids, spans, entropy)
            spans = find_spans(ids, markers, has_bos)
        order = self._order(spans.option_counts, kinds, targets, entropy) if is_training else None
        if order is None:
            order = np.arange(len(targets))
        else:
            ids = batching.rearranged(ids, spans, order)
            targets = targets[order]
            spans = find_spans(ids, markers, has_bos)
        is_reordered = not self.processor.layout.isolates_options and not np.array_equal(ids, encoded)
        is_augmented = is_mixed or is_reordered or len(ids) < len(encoded)
        arrays, spans = self.processor.layout.arrange(ids, spans, kinds)
        ids = arrays["input_ids"]
        arrays.update(targets=np.zeros(len(ids)), option_index=np.full(len(ids), IGNORE))
        arrays["targets"][spans.option_ends] = targets
        arrays["option_index"][spans.option_ends] = order
        arrays["question_types"] = np.full(len(ids), IGNORE)
        arrays["question_types"][spans.decides] = kinds
        labelled = ragged.sums(targets, spans.option_counts) > 0
        arrays["labels"] = np.where(labelled, ragged.argmaxima(targets, spans.option_counts), IGNORE)
        states = np.broadcast_to(row.get("state_digests", UNKNOWN), len(kinds))
        if "asked" in row:
            asked = [list(row["asked"]), states.tolist(), None]  # it ends in a byte that no padding has
            arrays["asked"] = np.frombuffer(msgspec.msgpack.encode(asked), np.uint8)
        if self.shuffle_options or self.max_options or self.drop_tokens or self.teacher_mix is not None:
            arrays["augmented" if is_training else "held_back"] = np.array([is_augmented])
        tags = {"weights": row.get("weights", 1), "question_digests": digests, "state_digests": states * labelled}
        tags["question_keys"] = keys
        if "source" in row:
            arrays["source_names"], tags["source"] = spelled_sources(row["source"], len(kinds))
        for name, values in tags.items():
            arrays[name] = np.zeros(len(ids), _DTYPES.get(name, np.int64))
            arrays[name][spans.decides] = values
        if "class_weights" in row:
            arrays["class_weights"] = np.zeros(len(ids))
            arrays["class_weights"][spans.option_ends] = np.asarray(row["class_weights"])[order]
        return arrays

    def __call__(self, rows: Sequence[EncodedRow]) -> Batch:
        if "gold" not in rows[0]:
            raise ValueError(
                f"expected encoded sequences, but got the columns {list(rows[0])}. Encode the records with "
                "processor.encode_dataset; with a model of your own, also set remove_unused_columns=False"
            )
        ids = [np.asarray(row["input_ids"], np.int64) for row in rows]
        epoch = int(self._epoch)
        # With no epoch, seed from the batch's tokens.
        salt = epoch if epoch >= 0 else zlib.crc32(np.concatenate(ids).tobytes())
        is_training = self._training()
        arrays = [self._arrays(row, tokens, salt, is_training) for row, tokens in zip(rows, ids)]
        padding = {
            "input_ids": self.processor.pad_token_id,
            "labels": IGNORE,
            **self.processor.layout.padding,
            "option_index": IGNORE,
            "question_types": IGNORE,
            "source_names": IGNORE,
        }
        batch = {}
        for name in arrays[0]:
            longest = max(1, *(len(row[name]) for row in arrays))
            width = -(-longest // self.pad_to_multiple_of) * self.pad_to_multiple_of
            padded = np.empty((len(rows), width), _DTYPES.get(name, np.int64))
            padded[:] = np.arange(width) if name in _OWN_INDEX else padding.get(name, 0)
            for target, row in zip(padded, arrays):
                target[: len(row[name])] = row[name]
            batch[name] = torch.from_numpy(padded)
        if self.return_mask:
            seen = structure_of(
                **{name: batch[name] for name in (*_OWN_INDEX, "position_ids")}, two_way=self.processor.two_way
            )
            batch["attention_mask"] = dense_mask(seen)
        return batch
