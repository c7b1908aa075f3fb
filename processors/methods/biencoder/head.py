"""The bi-encoder's head. Each option gets weights, whose last is a bias, and logit = weights · [state, 1].

A *pair* is an option together with its question's type and instructions. A pair that `fit_head` saw has learnt
weights in a table, and its text is not read at all. Any other pair's weights come from its text.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize, pad
from transformers import PreTrainedModel

from ... import ragged
from ...attention.paths import Path
from ...encoding.spans import NOUL
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.output import log_sums
from .logistic import Problem
from .texts import Pooling, PoolingConfig, QuestionBatch, Texts

Vectors = Callable[[np.ndarray], torch.Tensor]  # from indices of texts to their unit vectors; an empty text's is 0

_CACHED = 1 << 14  # texts; about 30 MB at a width of 384
_SCALE = 15.0  # from a cosine to a logit
_NOTHING = 0.25  # the cosine given to an option with no text, such as a noul's "false"
_HIDDEN = 256
_NO_PAIR = np.iinfo(np.int64).min


def _on(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(values).to(like.device)


def _log_total(logits: torch.Tensor, question: torch.Tensor) -> torch.Tensor:
    """Return, for each logit, the log-sum-exp of those of its question, along the last axis."""
    return log_sums(logits, question, -1, logits.shape[-1]).index_select(-1, question)


class Lookup(NamedTuple):
    """For each option: its place in the table, or 0; and whether its question has an option that is not there."""

    slots: np.ndarray
    by_text: np.ndarray


class OptionWeights(NamedTuple):
    """All that the logits need apart from the states.

    Attributes:
        values: The distinct rows of weights, `[rows, size + 1]`.
        rows: For each option, its row.
        shared, shared_text, shared_question: The learnt options of questions that also have new ones; the row that
            each one's text gives; and their questions, numbered from 0.
    """

    values: torch.Tensor
    rows: torch.Tensor
    shared: torch.Tensor
    shared_text: torch.Tensor
    shared_question: torch.Tensor

    def logits(self, every: torch.Tensor, state_of: torch.Tensor | None = None) -> torch.Tensor:
        """Return a logit for each option, given the `[states, rows]` logits and each option's state; or else for every
        state.

        Learnt weights outbid any text, so a new option beside learnt ones would never win. There the texts decide how
        much probability the learnt options get together, and the learnt weights decide how they share it.
        """
        first = torch.zeros_like(self.rows)
        if state_of is not None:
            every = every.flatten()
            first = state_of * len(self.values)
        logits = every.index_select(-1, first + self.rows)
        if not len(self.shared):
            return logits
        learnt = logits.index_select(-1, self.shared)
        from_text = every.index_select(-1, first[self.shared] + self.shared_text)
        shift = _log_total(from_text, self.shared_question) - _log_total(learnt, self.shared_question)
        return logits.scatter_add(-1, self.shared.expand_as(shift), shift)


class SimilarityHead(nn.Module):
    """A text's weights are its vector times a scale, plus the output of a small network that starts at 0.

    The network sees the instructions too, so two questions with the same options can learn different answers.
    """

    keys: torch.Tensor
    row_parts = 1  # a row holds so many vectors, each with one number behind it

    def __init__(self, config: PackedDecisionConfig, hidden_size: int) -> None:
        nn.Module.__init__(self)
        self.pooling = Pooling(hidden_size, cast(PoolingConfig, config.pooling))
        pairs = config.learnt_pairs
        self.size = self.pooling.size
        self.log_scale = nn.Parameter(torch.zeros(1))
        self.inner = nn.Linear(3 * self.size + 4, _HIDDEN)
        self.outer = nn.Linear(_HIDDEN, self.size + 1)
        self.register_buffer("keys", torch.full((pairs + 1,), _NO_PAIR))
        self.table = nn.Parameter(torch.zeros(pairs + 1, self.row_parts * (self.size + 1)))

    @torch.no_grad()
    def start(self) -> None:
        self.log_scale.fill_(math.log(_SCALE))
        nn.init.normal_(self.inner.weight, std=self.inner.in_features**-0.5, generator=torch.Generator().manual_seed(0))
        for parameter in (self.inner.bias, self.outer.weight, self.outer.bias):
            parameter.zero_()

    def set_table(self, keys: np.ndarray, weights: torch.Tensor) -> None:
        """Replace the table. `keys` are sorted. Slot 0 stays empty, so that no tensor ever is."""
        self.keys = _on(np.append(_NO_PAIR, keys), self.table)
        self.table = nn.Parameter(pad(weights, (0, 0, 1, 0)).to(self.table), self.table.requires_grad)

    def update_table(self, keys: np.ndarray, weights: torch.Tensor) -> None:
        """Set the weights of these pairs. Other pairs keep their weights."""
        every, first = np.unique(np.concatenate([keys, self.keys[1:].cpu().numpy()]), return_index=True)
        self.set_table(every, torch.cat([weights, self.table[1:].detach().float().cpu()])[first])

    def _host_keys(self) -> np.ndarray:
        """Return the table's keys. Reading them waits for the device, so that is done only when they change."""
        version = (id(self.keys), self.keys.data_ptr(), self.keys._version)
        if vars(self).get("_read_keys", (None,))[0] != version:
            vars(self)["_read_keys"] = (version, self.keys, self.keys.cpu().numpy())
        return vars(self)["_read_keys"][2]

    def look_up(self, asked: QuestionBatch) -> Lookup:
        keys = self._host_keys()
        slots = np.searchsorted(keys, asked.pairs, "right") - 1
        slots *= keys[slots] == asked.pairs
        return Lookup(slots, (ragged.sums(slots == 0, asked.counts) > 0)[asked.question_of])

    def texts_needed(self, asked: QuestionBatch, options: np.ndarray) -> np.ndarray:
        """Return the texts that `meanings` and `weights` read for these options."""
        return np.union1d(asked.instructions[asked.question_of[options]], asked.options[options])

    def meanings(self, asked: QuestionBatch, options: np.ndarray, vectors: Vectors) -> torch.Tensor:
        """Return what a state is compared with, as weights: an option's text, or a noul's instructions."""
        question = asked.question_of[options]
        offered = vectors(asked.options[options])
        has_text = asked.texts.sizes[asked.options[options]] > 0
        with_instructions = (asked.kinds[question] == NOUL) & (has_text | (asked.levels[options] == 1))
        meant = normalize(offered + vectors(asked.instructions[question]) * _on(with_instructions, offered)[:, None])
        return torch.cat([meant, _NOTHING * (meant == 0).all(1, keepdim=True)], 1)

    def _from_text(self, asked: QuestionBatch, options: np.ndarray, vectors: Vectors) -> torch.Tensor:
        question = asked.question_of[options]
        meant = self.meanings(asked, options, vectors)
        instructions = vectors(asked.instructions[question])
        asking = instructions * self.size**0.5
        offered = meant[:, :-1] * self.size**0.5
        flags = np.column_stack([asked.kinds[question, None] == np.arange(3), np.minimum(asked.levels[options], 1)])
        inputs = torch.cat([asking, offered, asking * offered, _on(flags, meant)], 1).to(self.inner.weight.dtype)
        weights = self.log_scale.float().exp() * meant + self.outer(nn.functional.gelu(self.inner(inputs)))
        return self.as_rows(weights, instructions)

    def as_rows(self, weights: torch.Tensor, instructions: torch.Tensor) -> torch.Tensor:
        return weights

    def row_logits(self, rows: torch.Tensor, passages: torch.Tensor, counts: np.ndarray) -> torch.Tensor:
        """Return the `[states, rows]` logits. Here each state is one passage."""
        return pad(passages, (0, 1), value=1) @ rows.T

    def as_problem(self, problem: Problem, passages: torch.Tensor, counts: np.ndarray) -> Problem:
        return problem

    def weights(self, asked: QuestionBatch, lookup: Lookup, vectors: Vectors) -> OptionWeights:
        """Return the options' weights.

        The network runs even on no option, so that every rank has a gradient for every weight.
        """
        slots, row_of = np.unique(lookup.slots, return_inverse=True)
        read = np.flatnonzero(lookup.by_text)
        _, first, text_row = np.unique(asked.pairs[read], return_index=True, return_inverse=True)
        text_row = text_row + len(slots)
        is_learnt = lookup.slots[read] > 0
        row_of[read[~is_learnt]] = text_row[~is_learnt]
        learnt = self.table.index_select(0, _on(slots, self.table)).float()
        values = torch.cat([learnt, self._from_text(asked, read[first], vectors)])
        question = np.unique(asked.question_of[read[is_learnt]], return_inverse=True)[1]
        return OptionWeights(
            values, *(_on(indices, values) for indices in (row_of, read[is_learnt], text_row[is_learnt], question))
        )


class Reading(NamedTuple):
    """Each option's logit, in fp32, and what it was made from."""

    logits: torch.Tensor
    passages: torch.Tensor
    weights: OptionWeights


def state_vectors(passages: torch.Tensor, counts: np.ndarray) -> torch.Tensor:
    """Return the direction of the mean of each state's passages."""
    if len(passages) == len(counts):
        return passages
    owners = torch.from_numpy(ragged.owners(counts)).to(passages.device)
    return normalize(passages.new_zeros(len(counts), passages.shape[1]).index_add(0, owners, passages))


@dataclass
class TextReader:
    """
    Attributes:
        budget: Tokens in one call of the backbone. With None there is exactly one call, as sharded training needs.
        cache: The vectors of instructions and options that were read before, by key. It is added to.
    """

    backbone: PreTrainedModel
    path: Path
    head: SimilarityHead
    budget: int | None = None
    cache: dict[int, torch.Tensor] | None = None

    def embed(self, ids: np.ndarray, sizes: np.ndarray, is_state: np.ndarray) -> torch.Tensor:
        """Return the encoder's own vectors, `[texts, size]`, for texts whose tokens are end to end in `ids`."""
        device = self.head.table.device
        pooled = []
        for members, hidden in self.path.read_texts(self.backbone, ids, sizes, self.budget):
            described = (torch.from_numpy(values[members]).to(device) for values in (sizes, is_state))
            with torch.autocast(device.type, enabled=False):
                pooled.append((members, self.head.pooling(hidden, *described)))
        order = np.argsort(np.concatenate([members for members, _ in pooled]))
        return torch.cat([vectors for _, vectors in pooled]).index_select(0, torch.from_numpy(order).to(device))

    def vectors(self, texts: Texts, wanted: np.ndarray) -> Vectors:
        cache = {} if self.cache is None else self.cache
        if len(cache) > _CACHED:
            cache.clear()
        wanted = wanted[texts.sizes[wanted] > 0]
        cached = list(map(cache.get, texts.keys[wanted].tolist()))
        is_new = np.array([vector is None for vector in cached], bool)
        new = wanted[is_new]
        old = wanted[~is_new]
        vectors = self.head.table.new_zeros(0, self.head.size, dtype=torch.float32)
        if len(new):
            vectors = normalize(self.embed(texts.tokens(new), texts.sizes[new], texts.is_state[new]))
        if self.cache is not None:
            kept = ~texts.is_state[new]
            cache.update(zip(texts.keys[new[kept]].tolist(), vectors[torch.from_numpy(kept)]))
        if len(old):
            vectors = torch.cat([vectors, torch.stack([vector for vector in cached if vector is not None])])
        vectors = pad(vectors, (0, 0, 1, 0))
        place = np.zeros(len(texts.keys), np.int64)
        place[np.concatenate([new, old])] = np.arange(1, len(vectors))
        return lambda chosen: vectors.index_select(0, torch.from_numpy(place[chosen]).to(vectors.device))

    def weights(self, asked: QuestionBatch, lookup: Lookup, states: np.ndarray) -> tuple[OptionWeights, torch.Tensor]:
        """Return the options' weights, and the vectors of `states`."""
        vectors = self.vectors(asked.texts, np.union1d(states, self.head.texts_needed(asked, lookup.by_text)))
        with torch.autocast(self.head.table.device.type, enabled=False):
            return self.head.weights(asked, lookup, vectors), vectors(states)

    def read(self, asked: QuestionBatch) -> Reading:
        weights, passages = self.weights(asked, self.head.look_up(asked), asked.passages)
        state_of = torch.from_numpy(asked.states[asked.question_of]).to(passages.device)
        with torch.autocast(passages.device.type, enabled=False):
            every = self.head.row_logits(weights.values, passages, asked.passage_counts)
            return Reading(weights.logits(every, state_of), passages, weights)
