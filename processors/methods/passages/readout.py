"""The readout of a bi-encoder that reads a long state as passages. `weighing` has the formula."""

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from ... import ragged
from ...attention.paths import embedding_of
from ..biencoder.logistic import Problem
from ..biencoder.reading import TextReader
from ..biencoder.readout import Similarity
from .weighing import PassageProblem, in_chunks, pooled_logits

_QUERY_SCALE = 12.0  # from the instructions' unit vector to the first query
_KEPT_TOKENS = 8192
_PART_TOKENS = 2048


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
