"""Finds a batch's distinct texts and what is asked about them, and pools each as sentence-transformers does."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np
import torch
from torch import nn

from ... import ragged
from ...encoding.spans import CHOICE, splitmix
from .layout import DECIDE, EMPTY, PADDING, PASSAGE, STATE, Layer


class PoolingConfig(TypedDict):
    """`skipped` counts the leading tokens that stay out of the pooling: of a state, and of any other text."""

    modes: list[str]
    layers: list[Layer]
    skipped: list[int]
    width: int | None


class RaggedTexts:
    """Texts whose tokens are end to end, `[tokens, H]`. `position` and `size` are each token's, as a column."""

    def __init__(self, sizes: torch.Tensor, tokens: int) -> None:
        self.count = len(sizes)
        self.text = torch.repeat_interleave(sizes, output_size=tokens)
        self.position = (torch.arange(tokens, device=sizes.device) - (sizes.cumsum(0) - sizes)[self.text])[:, None]
        self.size = self.spread(sizes)

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        return values[self.text, None]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(self.count, values.shape[1]).index_add(0, self.text, values)

    def max(self, values: torch.Tensor) -> torch.Tensor:
        empty = values.new_zeros(self.count, values.shape[1])
        return empty.scatter_reduce(0, self.text[:, None].expand_as(values), values, "amax", include_self=False)


class PaddedTexts(RaggedTexts):
    """Texts that are padded on the right, `[texts, tokens, H]`, as in an export."""

    def __init__(self, sizes: torch.Tensor, tokens: int) -> None:
        self.position = torch.arange(tokens)[:, None]
        self.size = self.spread(sizes)

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        return values[:, None, None]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return values.sum(1)

    def max(self, values: torch.Tensor) -> torch.Tensor:
        return values.amax(1)


def _pooled(mode: str, hidden: torch.Tensor, texts: RaggedTexts, first: torch.Tensor) -> torch.Tensor:
    counted = (texts.position >= first) & (texts.position < texts.size)
    if mode == "max":
        return texts.max(hidden.masked_fill(~counted, -torch.inf))
    if mode in ("cls", "lasttoken"):
        counted = texts.position == (first if mode == "cls" else texts.size - 1)
    weights = (counted * (texts.position + 1) if mode == "weightedmean" else counted).to(hidden.dtype)
    total = texts.sum(weights)
    return texts.sum(hidden * weights) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Pooling(nn.Module):
    """Dense layers are buffers: they stay as the encoder's makers trained them."""

    def __init__(self, hidden_size: int, config: PoolingConfig) -> None:
        super().__init__()
        self.settings = config
        self.size = hidden_size * len(config["modes"])
        for number, layer in enumerate(config["layers"]):
            if layer["kind"] == "dense":
                self.size = layer["out_features"]
                self.register_buffer(f"weight_{number}", torch.zeros(self.size, layer["in_features"]))
                self.register_buffer(f"bias_{number}", torch.zeros(self.size))
        self.size = min(self.size, config["width"] or self.size)

    def forward(self, hidden: torch.Tensor, sizes: torch.Tensor, is_state: torch.Tensor) -> torch.Tensor:
        """Return one vector for each text, from hidden states that are ragged or padded."""
        of_state, of_other = self.settings["skipped"]
        texts = (RaggedTexts if hidden.dim() == 2 else PaddedTexts)(sizes, hidden.shape[-2])
        first = texts.spread(torch.minimum(torch.where(is_state, of_state, of_other), sizes - 1))
        vectors = torch.cat([_pooled(mode, hidden.float(), texts, first) for mode in self.settings["modes"]], 1)
        for number, layer in enumerate(self.settings["layers"]):
            if layer["kind"] == "dense":
                weight, bias = (self.get_buffer(f"{name}_{number}").float() for name in ("weight", "bias"))
                vectors = getattr(nn, layer["activation"])()(nn.functional.linear(vectors, weight, bias))
            else:
                vectors = nn.functional.normalize(vectors)
        return vectors[:, : self.size]


@dataclass
class Texts:
    """Distinct texts: text i is `sizes[i]` tokens of `ids` from `starts[i]`. An empty one has size 0 and key 0."""

    ids: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray
    is_state: np.ndarray

    def tokens(self, chosen: np.ndarray) -> np.ndarray:
        return self.ids[ragged.ranges(self.starts[chosen], self.sizes[chosen])]


@dataclass
class QuestionBatch:
    """A batch's questions, with their texts as indices into `texts`.

    Attributes:
        passages, passage_counts: The texts of the batch's states, and how many each state has. Mostly that is one.
        states, instructions, kinds, counts: For each question: its state, its text, its type, its number of options.
        options: For each option, its text.
        levels: For each option: a score's level, 1 for a noul's "true", and otherwise 0.
    """

    texts: Texts
    passages: np.ndarray
    passage_counts: np.ndarray
    states: np.ndarray
    instructions: np.ndarray
    kinds: np.ndarray
    counts: np.ndarray
    options: np.ndarray
    places: np.ndarray  # of each option's logit, in the flattened batch
    levels: np.ndarray

    @cached_property
    def question_of(self) -> np.ndarray:
        return ragged.owners(self.counts)

    def passages_of(self, states: np.ndarray) -> np.ndarray:
        return self.passages[ragged.ranges(ragged.offsets_of(self.passage_counts)[states], self.passage_counts[states])]

    @cached_property
    def pairs(self) -> np.ndarray:
        """Return, for each option, a 64-bit key of its question's type and instructions, its own text, and
        its level.
        """
        asking = splitmix(self.texts.keys[self.instructions] + self.kinds.astype(np.uint64))[self.question_of]
        return splitmix(splitmix(asking + self.texts.keys[self.options]) + self.levels.astype(np.uint64)).view(np.int64)


def parse_batch(batch: Mapping[str, torch.Tensor]) -> QuestionBatch:
    given = torch.stack([batch[name] for name in ("input_ids", "position_ids", "roles", "option_index")]).flatten(1)
    ids, positions, token_roles, numbers = given.cpu().numpy()
    starts = np.flatnonzero(positions == 0)
    sizes = np.diff(starts, append=len(ids))
    role = token_roles[starts]
    is_state = (role == STATE) | (role == PASSAGE)
    is_read = (role != PADDING) & (role < EMPTY)
    keys = (np.add.reduceat(splitmix(ids << 32 | positions), starts) + is_state) * is_read
    keys, first, text_of = np.unique(keys, return_index=True, return_inverse=True)
    texts = Texts(ids, starts[first], (sizes * is_read)[first], keys, is_state[first])

    # A question is its instructions, its options and its <decide>, in that order.
    ends = starts + sizes - 1
    decides = np.flatnonzero(role >= DECIDE)
    options = np.flatnonzero(numbers[ends] >= 0)
    counts = np.diff(np.searchsorted(options, decides), prepend=0)
    states = np.flatnonzero(role == STATE)
    kinds = role[decides] - DECIDE
    question_of = ragged.owners(counts)
    levels = np.zeros(len(options), np.int64)
    levels[np.lexsort((numbers[ends[options]], question_of))] = ragged.ranges(counts * 0, counts)
    return QuestionBatch(
        texts,
        passages=text_of[is_state],
        passage_counts=np.add.reduceat(is_state.astype(np.int64), states),
        states=np.searchsorted(states, decides) - 1,
        instructions=text_of[decides - counts - 1],
        kinds=kinds,
        counts=counts,
        options=text_of[options],
        places=ends[options],
        levels=levels * (kinds != CHOICE)[question_of],
    )
