"""How an option weighs a state's passages, and the fit of that on frozen vectors.

An option's row is `[weights, bias, query, gain]`. With `a` the softmax over passages `x` of `query · x`:

    logit = log Σ a · exp(weights · x) + gain · log mean exp(query · x) + bias

The query finds what the question is about, and the weights may pick a passage of their own. The second term says
whether anything was found. With one passage and no gain, this is the bi-encoder's `weights · x + bias`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import pad

from ... import ragged
from ...modeling.loss import log_sums
from ..biencoder.logistic import Problem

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
