"""Finds a batch's distinct texts, and what is asked about them. This runs on the host."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ... import ragged
from ...layouts.hashing import splitmix
from ...layouts.markers import CHOICE
from .roles import DECIDE, EMPTY, PADDING, PASSAGE, STATE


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
