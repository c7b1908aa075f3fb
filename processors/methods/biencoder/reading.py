"""Runs a backbone and a head over a batch, and reads each distinct text once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import normalize, pad
from transformers import PreTrainedModel

from ... import ragged
from ...attention.paths import Path
from .head import Lookup, OptionWeights, SimilarityHead, Vectors
from .texts import QuestionBatch, Texts

_CACHED = 1 << 14  # texts; about 30 MB at a width of 384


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
