"""Stores both hypotheses of an option that has two."""

import numpy as np

from ... import ragged
from ...encoding.assembly import Assembly
from ...layouts.prompts import Prompt
from .layout import Pairs


class EntailmentAssembly(Assembly):
    """Such an option's tokens are those of its name, the layout's separator, and those of its description."""

    layout: Pairs

    def _read_options(self, prompt: Prompt) -> None:
        _, questions = self.columns.distinct_questions
        names = [name for question in questions for name in self.layout.prompt.names(question)]
        offered = self.columns.option_places
        is_named = np.array(list(map(bool, names)), bool)[offered]
        if not is_named.any():
            return
        named, firsts, numbers = np.unique(offered[is_named], return_index=True, return_inverse=True)
        names = [names[place] for place in named]
        descriptions = self.options[is_named][firsts]
        name_ids, name_sizes, _ = self._tokenize.ends(names, self.settings.max_option)

        pool = np.concatenate([self.pool, name_ids, [self.layout.separator]])
        name_starts = len(self.pool) + ragged.offsets_of(name_sizes)[:-1]
        ones = np.ones_like(name_sizes)
        part_starts = np.stack([name_starts, ones * (len(pool) - 1), self.starts[descriptions]], 1)
        part_sizes = np.stack([name_sizes, ones, self.lengths[descriptions]], 1)
        joined = pool[ragged.ranges(part_starts.ravel(), part_sizes.ravel())].astype(self.pool.dtype)
        sizes = part_sizes.sum(1)

        self.options[is_named] = len(self.texts) + numbers
        self.texts = self.texts + [name + self.texts[text] for name, text in zip(names, descriptions)]
        self.starts = np.append(self.starts, len(self.pool) + ragged.offsets_of(sizes)[:-1])
        self.pool = np.append(self.pool, joined)
        self.lengths = np.append(self.lengths, sizes)
        self.whole_lengths = np.append(self.whole_lengths, name_sizes + 1 + self.whole_lengths[descriptions])
        self._unknown = np.append(self._unknown, ragged.sums(joined == self._tokenize.unknown_id, sizes))
