"""Penalised logistic regression on frozen vectors, for questions with any options and with soft targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ... import ragged

_STRENGTHS = (0.05, 0.5, 5.0)  # of the L2 penalty, for vectors whose variance sums to 1
_BIAS_PENALTY = 0.01
_CHUNK = 1 << 22  # logits in one matrix product
_HELD_OUT = 0.25
_SIGNIFICANT = 2.0


@dataclass
class Problem:
    """Labelled questions about states, in the order of their states.

    Attributes:
        vectors: `[states, size]`.
        states, counts, groups: For each question: its state, its number of options, and which question it is.
        pairs, targets: For each option: which row of weights it is scored by, and its probability.
        emphasis: For each option, the factor on its target in the loss, unless all are 1.
    """

    vectors: torch.Tensor
    states: np.ndarray
    counts: np.ndarray
    groups: np.ndarray
    pairs: np.ndarray
    targets: np.ndarray
    emphasis: np.ndarray | None = field(default=None, kw_only=True)

    def emphasis_of(self, options: np.ndarray | slice) -> np.ndarray | None:
        return None if self.emphasis is None else self.emphasis[options]

    def select(self, questions: np.ndarray) -> "Problem":
        options = np.repeat(questions, self.counts)
        used, states = np.unique(self.states[questions], return_inverse=True)
        per_question = (states, self.counts[questions], self.groups[questions])
        per_option = (self.pairs[options], self.targets[options])
        return Problem(self.vectors[used], *per_question, *per_option, emphasis=self.emphasis_of(options))

    @classmethod
    def join(cls, parts: Sequence["Problem"]) -> "Problem":
        firsts = ragged.offsets_of(np.array([len(part.vectors) for part in parts]))
        states = np.concatenate([part.states + first for part, first in zip(parts, firsts)])
        others = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("counts", "groups", "pairs", "targets")
        )
        factors = [np.ones(len(part.pairs)) if part.emphasis is None else part.emphasis for part in parts]
        emphasis = np.concatenate(factors) if any(part.emphasis is not None for part in parts) else None
        return cls(torch.cat([part.vectors for part in parts]), states, *others, emphasis=emphasis)

    @torch.autocast("cpu", enabled=False)
    def logits(self, weights: torch.Tensor) -> torch.Tensor:
        """Return each option's state's vector times its pair's row of `weights`."""
        step = max(1, _CHUNK // len(weights))
        chunks = []
        state_of = np.repeat(self.states, self.counts)
        edges = np.searchsorted(state_of, np.arange(0, len(self.vectors) + step, step))
        for vectors, start, stop in zip(self.vectors.split(step), edges, edges[1:]):
            places = state_of[start:stop] % step * len(weights) + self.pairs[start:stop]
            chunks.append((vectors @ weights.T).flatten().index_select(0, torch.from_numpy(places)))
        return torch.cat(chunks)

    def biased_logits(self, weights: torch.Tensor) -> np.ndarray:
        """Compute as `logits`, for weights whose last column is a bias."""
        return self.logits(weights[:, :-1]).numpy() + weights[:, -1].numpy()[self.pairs]

    def fit(self, prior: torch.Tensor, strength: float | None = None) -> torch.Tensor:
        return fit_weights(self, prior, strength)

    def losses(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each question's cross-entropy, and its slope at each logit."""
        log_probs = ragged.log_softmax(logits, self.counts)
        if self.emphasis is None:
            return -ragged.sums(log_probs * self.targets, self.counts), np.exp(log_probs) - self.targets
        targets = self.targets * self.emphasis
        totals = np.repeat(ragged.sums(targets, self.counts), self.counts)
        return -ragged.sums(log_probs * targets, self.counts), np.exp(log_probs) * totals - targets


def _solve(
    problem: Problem, prior: torch.Tensor, start: torch.Tensor, penalties: torch.Tensor, steps: int
) -> torch.Tensor:
    """Find the weights with the least loss.

    The vectors are uncorrelated, so scaling each weight by its own curvature makes L-BFGS converge in few steps.
    """
    asked = np.bincount(problem.pairs, minlength=len(prior))
    share = np.bincount(problem.pairs, problem.targets, len(prior)) / np.maximum(asked, 1)
    spread = torch.from_numpy(0.3 * np.maximum(share * (1 - share), 1e-3) * asked).float()
    penalty = torch.cat([penalties[:, None].expand_as(prior[:, 1:]), torch.full((len(prior), 1), _BIAS_PENALTY)], 1)
    unit = (spread[:, None] * problem.vectors.square().mean(0) + penalty).rsqrt()
    free = ((start - prior) / unit).requires_grad_()
    optimizer = torch.optim.LBFGS([free], max_iter=steps, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> float:
        optimizer.zero_grad()
        offsets = free * unit
        logits = problem.logits(prior + offsets)
        penalised = (penalty * offsets.square()).sum() / 2
        losses, slopes = problem.losses(logits.detach().numpy())
        (logits @ torch.from_numpy(slopes).float() + penalised).backward()
        return float(losses.sum()) + penalised.item()

    optimizer.step(loss)
    return prior + free.detach() * unit


def _strengths(problem: Problem, prior: torch.Tensor, group_of: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each pair's penalty, and weights to start from.

    Clean labels want a weak penalty, and noisy ones a strong one. A question moves to the next strength only while
    its held-out loss is clearly lower there.
    """
    groups = problem.groups.max() + 1
    held = (np.random.default_rng(0).random(len(problem.vectors)) < _HELD_OUT)[problem.states]
    if held.all() or not held.any():
        return torch.full((len(prior),), _STRENGTHS[0]), prior
    fitted = problem.select(~held)
    checked = problem.select(held)
    chosen = np.full(groups, _STRENGTHS[0], np.float32)
    moving = np.ones(groups, bool)
    first = None
    before = None
    for strength in _STRENGTHS:
        weights = _solve(fitted, prior, prior, torch.full((len(prior),), strength), 12)
        losses = checked.losses(checked.logits(weights).numpy())[0]
        if before is not None:
            total, squares = (np.bincount(checked.groups, (before - losses) ** power, groups) for power in (1, 2))
            moving &= total > _SIGNIFICANT * np.sqrt(squares)
            chosen[moving] = strength
        first = weights if first is None else first
        before = losses
        if not moving.any():
            break
    return torch.from_numpy(chosen[group_of]), prior if first is None else first


@torch.autocast("cpu", enabled=False)
@torch.enable_grad()
def fit_weights(problem: Problem, prior: torch.Tensor, strength: float | None = None) -> torch.Tensor:
    """Return the weights, `[pairs, size + 1]` with the bias last, that fit the targets and stay near `prior`.

    Without a `strength`, each question's penalty is chosen on held-out states.
    """
    problem = Problem.join([problem])
    centre = problem.vectors.mean(0)
    centred = problem.vectors - centre
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    scale = variances.sum().clamp(min=1e-4).sqrt()  # some encoders keep all their vectors in a narrow cone
    problem = replace(problem, vectors=torch.nn.functional.pad(centred @ axes / scale, (0, 1), value=1))
    prior = torch.cat([prior[:, :-1] @ axes * scale, prior[:, -1:] + prior[:, :-1] @ centre[:, None]], 1)

    group_of = np.zeros(len(prior), np.int64)
    group_of[problem.pairs] = np.repeat(problem.groups, problem.counts)
    penalties, start = (
        (torch.full((len(prior),), strength), prior) if strength else _strengths(problem, prior, group_of)
    )
    weights = _solve(problem, prior, start, penalties, 25)
    slopes = weights[:, :-1] @ axes.T / scale
    return torch.cat([slopes, weights[:, -1:] - slopes @ centre[:, None]], 1)
