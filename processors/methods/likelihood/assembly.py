"""Parts a question from its options where the tokens of the whole text do."""

from collections.abc import Sequence

import numpy as np

from ... import ragged
from ...encoding.assembly import Assembly
from ...layouts.prompts import Context
from .layout import CUE, LINE_START, Likelihood


class LikelihoodAssembly(Assembly):
    """Each option was tokenized behind the question's last word, since one token may span the two.

    The tokens of that word which all of a question's options share stay with the question. The others are scored.
    """

    layout: Likelihood

    def _drop_contexts(self, contexts: Sequence[Context]) -> None:
        super()._drop_contexts(contexts)
        if self.layout.prompt.tokenizes_parts:
            return
        ids, sizes = self._tokenize([LINE_START, LINE_START + CUE])
        cue = ids[2 * sizes[0] :]
        texts, which = np.unique(self.options, return_inverse=True)
        places = np.arange(len(cue))
        tokens = self.pool.take(self.starts[texts, None] + places, mode="clip")
        agrees = (tokens == cue) & (places + 1 < self.lengths[texts, None])
        counts = self.columns.option_counts
        shared = -ragged.maxima(-agrees.cumprod(1).sum(1)[which], counts)
        self.options = self._parts(self.options, np.repeat(shared, counts), 0)
        self.instructions = self._parts(self.instructions, 0, len(cue) - shared)
        if not self.lengths[self.instructions].all():
            raise ValueError("this tokenizer makes one token of a whole prompt and its option; give instructions")

    def _parts(self, texts: np.ndarray, front: np.ndarray | int, back: np.ndarray | int) -> np.ndarray:
        """List the texts once more without so many tokens at either end, and return their new numbers."""
        cuts = np.stack(np.broadcast_arrays(texts, front, back))
        shape = cuts.max(1, initial=0) + 1
        keys, which = np.unique(np.ravel_multi_index(cuts, shape), return_inverse=True)
        texts, front, back = np.unravel_index(keys, shape)
        first = len(self.texts)
        self.texts = self.texts + [self.texts[text] for text in texts]
        self.starts = np.append(self.starts, self.starts[texts] + front)
        self.lengths = np.append(self.lengths, self.lengths[texts] - front - back)
        self.whole_lengths = np.append(self.whole_lengths, self.whole_lengths[texts] - front - back)
        self._unknown = np.append(self._unknown, self._unknown[texts])
        return first + which
