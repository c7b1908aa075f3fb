"""How an option weighs a state's passages: the readout, its fit on frozen vectors, its scorer and its graph.

An option's row is `[weights, bias, query, gain]`. With `a` the softmax over passages `x` of `query · x`:

    logit = log Σ a · exp(weights · x) + gain · log mean exp(query · x) + bias

The query finds what the question is about, and the weights may pick a passage of their own. The second term says
whether anything was found. With one passage and no gain, this is the bi-encoder's `weights · x + bias`.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from jev_dataset.display import note
from jev_dataset.records.record import Record
from jev_dataset.records.values import loads

from ... import ragged
from ...artifacts.policy import Evidence
from ...attention.paths import embedding_of
from ...backbones import UnsupportedBackbone
from ...model import PackedDecisionModel
from ...modeling.output import log_sums
from ...processor import JevProcessor
from ...scorers.base import Logits
from ..biencoder.head import Reading, TextReader
from ..biencoder.logistic import Problem
from ..biencoder.readout import CachedScorer, Similarity, SimilarityGraph
from ..biencoder.texts import QuestionBatch
from .layout import Passage, PassageAssembly, PassagePrompt, fields

_CHUNK = 1 << 23  # similarities in one matrix product
_STRONG = 0.3  # these three are L2 penalties, for vectors whose variance sums to 1
_WEAK = 0.05
_QUERY_PENALTY = 0.06
_HELD_OUT = 0.25
_SIGNIFICANT = 2.0
_GAIN_PENALTY = 3.0
_BIAS_PENALTY = 0.01
_STEPS = 60
_TYPICAL_SCALE = 15.0
_QUERY_SCALE = 12.0  # from the instructions' unit vector to the first query
_KEPT_TOKENS = 8192
_PART_TOKENS = 2048
_SHOWN = 20


def parts_of(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    size = rows.shape[1] // 2 - 1
    return rows.split([size, 1, size, 1], 1)


def pooled_logits(rows: torch.Tensor, passages: torch.Tensor, counts: np.ndarray) -> torch.Tensor:
    """Return the logits as `[states, rows]`, for states whose passages' vectors are end to end."""
    weights, bias, query, gain = parts_of(rows)
    if len(passages) == len(counts):
        return passages @ weights.T + gain.T * (passages @ query.T) + bias.T
    owners = torch.from_numpy(ragged.owners(counts)).to(rows.device)
    relevance = passages @ query.T
    total = log_sums(relevance, owners[:, None], 0, len(counts))
    sizes = torch.from_numpy(counts).to(rows)[:, None]
    return (
        log_sums(relevance + passages @ weights.T, owners[:, None], 0, len(counts))
        - total
        + gain.T * (total - sizes.log())
        + bias.T
    )


def passage_weights(rows: torch.Tensor, passages: torch.Tensor) -> torch.Tensor:
    """Return each passage's share of the sum above, as `[rows, passages]`."""
    weights, _, query, _ = parts_of(rows)
    return ((query + weights) @ passages.T).softmax(1)


def in_chunks(counts: np.ndarray, width: int) -> Iterator[tuple[slice, slice]]:
    """Yield runs of states, and of their passages, whose product with so many rows is not too large."""
    offsets = ragged.offsets_of(counts)
    firsts = np.flatnonzero(np.diff(offsets[:-1] // max(1, _CHUNK // width), prepend=-1)).tolist()
    for first, last in zip(firsts, [*firsts[1:], len(counts)]):
        yield slice(first, last), slice(offsets[first], offsets[last])


@dataclass
class PassageProblem(Problem):
    """`vectors` are the states' means, and `sizes` says how many of `passages` each has."""

    passages: torch.Tensor
    sizes: np.ndarray

    def select(self, questions: np.ndarray) -> "PassageProblem":
        used = np.isin(np.arange(len(self.sizes)), self.states[questions])
        passages = self.passages[torch.from_numpy(np.repeat(used, self.sizes))]
        return PassageProblem(**vars(super().select(questions)), passages=passages, sizes=self.sizes[used])

    def _chunks(self, rows: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        state_of = np.repeat(self.states, self.counts)
        for states, passages in in_chunks(self.sizes, len(rows)):
            options = slice(*np.searchsorted(state_of, [states.start, states.stop]))
            every = pooled_logits(rows, self.passages[passages], self.sizes[states])
            yield options, every[state_of[options] - states.start, self.pairs[options]]

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def biased_logits(self, weights: torch.Tensor) -> np.ndarray:
        """Return each option's logit.

        Rows with no query are the texts' unit vectors, and are pooled as they would be at a typical scale.
        """
        if (width := weights.shape[1]) == self.vectors.shape[1] + 1:
            return self.biased_logits(pad(weights * _TYPICAL_SCALE, (0, width))) / _TYPICAL_SCALE
        return torch.cat([logits for _, logits in self._chunks(weights)]).numpy()

    @torch.enable_grad()
    @torch.autocast("cpu", enabled=False)
    def fit(self, prior: torch.Tensor, strength: float | None = None) -> torch.Tensor:
        """Fit the rows.

        A question's options share one query. States that are each one passage get the bi-encoder's own fit.
        """
        start = parts_of(prior)
        width = prior.shape[1] // 2
        if (self.sizes == 1).all() and not start[3].any():
            return torch.cat([super().fit(prior[:, :width], strength), prior[:, width:]], 1)
        group_of = np.zeros(len(prior), np.int64)
        group_of[self.pairs] = np.repeat(self.groups, self.counts)
        strengths = np.where(self._underfits(prior, group_of)[group_of], _WEAK, _STRONG)
        return self._solve(prior, group_of, torch.from_numpy(strengths).float()[:, None], _STEPS)

    def _underfits(self, prior: torch.Tensor, group_of: np.ndarray) -> np.ndarray:
        """Return, for each question, whether the weak penalty gives a clearly lower loss on held-out states."""
        held = (np.random.default_rng(0).random(len(self.sizes)) < _HELD_OUT)[self.states]
        count = self.groups.max() + 1
        if held.all() or not held.any():
            return np.zeros(count, bool)
        fitted = self.select(~held)
        checked = self.select(held)
        tried = (fitted._solve(prior, group_of, strength, _STEPS // 2) for strength in (_STRONG, _WEAK))
        strong, weak = (checked.losses(checked.biased_logits(rows))[0] for rows in tried)
        total, squares = (np.bincount(checked.groups, (strong - weak) ** power, count) for power in (1, 2))
        return total > _SIGNIFICANT * np.sqrt(squares)

    def loss_and_gradient(self, rows: torch.Tensor) -> tuple[float, torch.Tensor | None]:
        """Return the summed cross-entropy and its gradient, chunk by chunk, so that memory stays bounded."""
        rows = rows.detach().requires_grad_()
        firsts = ragged.offsets_of(self.counts)
        total = 0.0
        for options, logits in self._chunks(rows):
            counts = self.counts[slice(*np.searchsorted(firsts, [options.start, options.stop]))]
            part = replace(self, counts=counts, targets=self.targets[options], emphasis=self.emphasis_of(options))
            losses, slopes = part.losses(logits.detach().numpy())
            logits.backward(torch.from_numpy(slopes).float())
            total += float(losses.sum())
        return total, rows.grad

    def _solve(
        self, prior: torch.Tensor, group_of: np.ndarray, strength: torch.Tensor | float, steps: int
    ) -> torch.Tensor:
        start = parts_of(prior)
        width = prior.shape[1] // 2
        centre = self.passages.mean(0)[:, None]
        variance = float(self.passages.var(0, correction=0).sum().clamp(min=1e-4))
        gained = self.biased_logits(torch.cat([0 * prior[:, :width], start[2], 1 + 0 * start[3]], 1))
        usual = torch.from_numpy(
            np.bincount(self.pairs, gained, len(prior)) / np.bincount(self.pairs, None, len(prior)).clip(1)
        )
        # The units and the centring leave the answer as it is, and let L-BFGS reach it in few steps.
        penalties = strength * variance, _BIAS_PENALTY, _QUERY_PENALTY * variance, _GAIN_PENALTY
        units = 2.5 / variance**0.5, 0.3, 2.5 / variance**0.5, 0.1
        shapes = start[0].shape, start[1].shape, (group_of.max() + 1, width - 1), start[3].shape
        free = [torch.zeros(*shape, requires_grad=True) for shape in shapes]
        optimizer = torch.optim.LBFGS(free, max_iter=steps, history_size=10, line_search_fn="strong_wolfe")

        def rows() -> torch.Tensor:
            weights, bias, query, gain = (scaled * unit for scaled, unit in zip(free, units))
            bias = bias - weights @ centre - gain * usual.float()[:, None]
            return prior + torch.cat([weights, bias, query[torch.from_numpy(group_of)], gain], 1)

        def loss() -> float:
            optimizer.zero_grad()
            fitted = rows()
            total, gradient = self.loss_and_gradient(fitted.detach())
            penalised = torch.stack(
                [
                    ((scaled * unit).square() * penalty).sum() / 2
                    for scaled, unit, penalty in zip(free, units, penalties)
                ]
            )
            torch.autograd.backward([fitted, penalised.sum()], [gradient, None])
            return total + penalised.sum().item()

        optimizer.step(loss)
        return rows().detach()


class PassageReader(TextReader):
    def embed(self, ids: np.ndarray, sizes: np.ndarray, is_state: np.ndarray) -> torch.Tensor:
        """Return the texts' vectors.

        Past some length the backward pass runs the encoder again, part by part, and no activation waits for it.
        """
        if len(ids) <= _KEPT_TOKENS or self.budget is None or not torch.is_grad_enabled():
            return super().embed(ids, sizes, is_state)
        order = np.argsort(sizes, kind="stable")
        starts = ragged.offsets_of(sizes)
        embed = super().embed
        parts = np.split(order, np.flatnonzero(np.diff(sizes[order].cumsum() // max(_PART_TOKENS, self.budget))) + 1)

        def read(members: np.ndarray, _: torch.Tensor) -> torch.Tensor:
            return embed(ids[ragged.ranges(starts[members], sizes[members])], sizes[members], is_state[members])

        # `checkpoint` replays the random state of only those devices that it finds among its tensors.
        on_device = torch.empty(0, device=embedding_of(self.backbone).device)
        vectors = [checkpoint(read, members, on_device, use_reentrant=False) for members in parts]
        return torch.cat(vectors)[torch.from_numpy(np.argsort(order)).to(vectors[0].device)]


class PassageReadout(Similarity):
    reader = PassageReader
    row_parts = 2

    @property
    def weighs_passages(self) -> bool:
        """Tell whether it has learnt anything that one passage alone cannot show."""
        return bool(self.table[:, -1].any())

    def as_rows(self, weights: torch.Tensor, instructions: torch.Tensor) -> torch.Tensor:
        return torch.cat([weights, pad(_QUERY_SCALE * instructions, (0, 1))], 1)

    def row_logits(self, rows: torch.Tensor, passages: torch.Tensor, counts: np.ndarray) -> torch.Tensor:
        if len(passages) == len(counts):
            return pooled_logits(rows, passages, counts)
        return torch.cat(
            [pooled_logits(rows, passages[tokens_of], counts[of]) for of, tokens_of in in_chunks(counts, len(rows))]
        )

    def as_problem(self, problem: Problem, passages: torch.Tensor, counts: np.ndarray) -> Problem:
        return PassageProblem(**vars(problem), passages=passages, sizes=counts)


def _evidence(passages: list[Passage], weights: np.ndarray) -> Iterator[Evidence]:
    for at in np.argsort(-weights, kind="stable")[:_SHOWN].tolist():
        passage = passages[at].stripped()
        quoted = Evidence(text=passage.text, start=passage.start, end=passage.end, weight=float(weights[at]))
        yield quoted if passage.field is None else {**quoted, "field": passage.field}


class PassageScorer(CachedScorer):
    _explains = False

    def explaining(self) -> "PassageScorer":
        other = copy.copy(self)
        other._explains = True
        return other

    def _longest_whole(self) -> int:
        return min(super()._longest_whole(), vars(self.processor.prompt)["longest_whole"])

    def score_one(self, record: Record) -> Logits | None:
        return None if self._explains else super().score_one(record)

    def _read(self, sequences: pa.Table, logits: Logits) -> tuple[QuestionBatch, Reading, Logits]:
        """Read the states, and find the evidence if that is wanted.

        A state that is read whole has no weights of its own, so its fields share alike.
        """
        asked, reading, logits = super()._read(sequences, logits)
        if not self._explains:
            return asked, reading, logits
        best = ragged.offsets_of(asked.counts)[:-1] + ragged.argmaxima(reading.logits.cpu().numpy(), asked.counts)
        rows = reading.weights.values[reading.weights.rows[best]]
        starts = ragged.offsets_of(asked.passage_counts)
        records = ragged.owners(logits.columns.question_counts)
        states = logits.columns.states
        evidence: list[list[Evidence]] = [[] for _ in records]
        for question, state, row in zip(np.flatnonzero(logits.answered), asked.states, rows):
            if passages := cast(PassageAssembly, logits.assembly).passages.get(records[question]):
                weights = (
                    passage_weights(row[None], reading.passages[starts[state] : starts[state + 1]])[0].cpu().numpy()
                )
            else:
                passages = [passage for passage in fields(loads(states[records[question]])) if passage.text.strip()]
                weights = np.ones(len(passages)) / max(1, len(passages))
            evidence[question] = list(_evidence(passages, weights))
        return asked, reading, logits._replace(evidence=evidence)


class PassagesGraph(SimilarityGraph):
    @classmethod
    def longest_state(cls, model: PackedDecisionModel, processor: JevProcessor) -> int:
        whole = cast(PassagePrompt, processor.prompt).longest_whole
        if processor.settings.max_state <= whole:
            return processor.settings.max_state
        if cast(PassageReadout, model.head).weighs_passages:
            reason = "a tokenizer.json cannot split a text into passages; `serve` takes the model as it is"
            raise UnsupportedBackbone(f"the passages layout cannot be exported to ONNX, since {reason}")
        note(
            f"An export cannot split a state into passages, so it cuts one at {whole:,} tokens, and sends it to review."
        )
        return whole
