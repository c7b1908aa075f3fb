"""The likelihood layout: each option goes on from its question, side by side with the others.

    state\n\n | Question: instructions\nAnswer | : option | : option | …

The parts have the whole text's tokens. The state ends before a line's first letter, where no token spans the join.
Each option starts with its own copy of the question's last token and lacks its own last token, so that every slot
predicts one of the option's tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from jev_dataset.records.questions import Question
from jev_dataset.records.values import Json, loads

from ... import ragged
from ...encoding.assembly import Assembly
from ...encoding.layout import Arranged, BiasShares, Layout, merely_count
from ...encoding.prompts import Context, Prompt, is_empty, render
from ...encoding.spans import IGNORE, Frame, Spans, Splice, keys_of, splitmix
from ...options import Hub
from .. import FOR_NEW_QUESTIONS

ANCHOR = "a"  # a text that goes on from another is tokenized behind this, or it would get a start's tokens
_LONGEST_STATE = 16384
_QUESTION_ROOM = 2048
CUE = "Answer:"
LINE_START = f"{ANCHOR}\n"
_BREAK = "\n\n"
_NEXT_LINE = "A"
_WORDS = {"false": "No", "true": "Yes"}


class LanguagePrompt(Prompt):
    """Its markers are ids past the vocabulary, so the tokenizer gains no token."""

    marker_tokens = ()
    starts_with_bos = False
    words_whole_questions = True


class LanguageLayout(Layout):
    reads_markers = False
    zero_shot = f"its probabilities are uncalibrated, and {FOR_NEW_QUESTIONS} does better than a small model"

    @classmethod
    def settings_for(
        cls, name: str, tokenizer: PreTrainedTokenizerBase, positions: int | None, hub: Hub
    ) -> dict[str, Any]:
        state = min(_LONGEST_STATE, positions * 3 // 4) if positions else _LONGEST_STATE
        return {"max_state": state, "max_len": state + _QUESTION_ROOM}

    def _openings(self, spans: Spans, size: int) -> list[Sequence[int]]:
        """Return what takes each state marker's place. A state with no token at all gets one."""
        is_empty = np.isin(spans.records + 1, np.concatenate([spans.records, spans.questions, [size]]))
        return [self.frame.before or [self.frame.filler] * needs_filler for needs_filler in is_empty.tolist()]


@dataclass
class LikelihoodPrompt(LanguagePrompt):
    """These settings keep what an earlier release's model has learnt.

    Attributes:
        drops_short_names: No option's name of one character or of digits is read.
        tokenizes_parts: The state, the question and each option are tokenized apart.
        weighs_evenly: The tokens behind an option's first colon count as much as those before it.
        reads_stems: Names such as `sol1` and `sol2` are read, although they merely count.
        debiases_bare: A share of the bias comes out of bare answers too.
    """

    name = "likelihood"

    drops_short_names: bool = False
    tokenizes_parts: bool = False
    weighs_evenly: bool = False
    reads_stems: bool = False
    debiases_bare: bool = False

    @property
    def state_suffix(self) -> str:  # type: ignore[override]
        return "" if self.tokenizes_parts else _BREAK

    def contexts(self) -> tuple[Context, Context, Context]:
        if self.tokenizes_parts:
            return ("", ""), (ANCHOR, ""), (ANCHOR, "")
        return ("", _NEXT_LINE), (LINE_START, ""), (LINE_START, "")

    def state(self, value: Json) -> str:
        return render(value) if self.tokenizes_parts else render(value) + _BREAK + _NEXT_LINE

    def question(self, question: Question) -> str:
        """Return a question's text.

        A noul's descriptions are part of its question, since they are no answer that a model would write.
        """
        asked = loads(question.instructions or "null")
        lines = [] if asked in (None, "") else [f"Question: {render(asked)}"]
        if question.type == "noul":
            described = zip(question.options[::-1], question.descriptions[::-1])
            lines += [f"{_WORDS[name]} means: {render(loads(text))}" for name, text in described if text]
        return "\n".join([LINE_START if self.tokenizes_parts else ANCHOR, *lines, CUE])

    def options(self, question: Question) -> list[str]:
        """Return the options' texts.

        Names that merely count the options say nothing, so the descriptions stand alone if they differ.
        """
        before = ANCHOR if self.tokenizes_parts else LINE_START + CUE
        if question.type == "noul":
            return [f"{before} {_WORDS[name]}" for name in question.options]
        named = super().options(question)
        texts = list(named)
        counts = merely_count(question.options, not self.reads_stems)
        for place, (name, stored) in enumerate(zip(question.options, question.descriptions)):
            description = loads(stored or "null")
            is_short = len(name) == 1 or name.isdecimal()
            if (is_short if self.drops_short_names else counts) and not is_empty(description):
                texts[place] = render(description)
        shown = texts if len(set(texts)) == len(texts) else named
        return [f"{before} {text if text.strip() else '-'}" for text in shown]


class Likelihood(LanguageLayout):
    """It adds three arrays.

    `next_ids` has the token that each of an option's slots predicts, `is_description` tells whether that token is or
    follows the option's first colon, and `option_keys` has each option's key.
    """

    prompt: LikelihoodPrompt
    isolates_options = True
    keeps_long_questions = True
    padding = {"next_ids": IGNORE}
    too_long_advice = "shorten the instructions"
    poor_advice = "another learning rate, or a larger backbone"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt | None = None) -> None:
        self.prompt = prompt if isinstance(prompt, LikelihoodPrompt) else LikelihoodPrompt()
        bare = 0.6 if self.prompt.debiases_bare else 0
        self.bias_shares = BiasShares(bare, described=0.9, score=0.9, noul=0.9, with_stems=not self.prompt.reads_stems)
        opener = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), 0)
        self.frame = Frame(Frame.of(tokenizer).before, (), opener)
        self.colon = tokenizer.encode(f"{ANCHOR}:", add_special_tokens=False)[-1]

    def _side_by_side(self, kinds: np.ndarray) -> np.ndarray:
        return np.ones(len(kinds), bool)

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        return np.maximum(1, states - 1 + self.frame.size) + instructions + ragged.maxima(options, counts) - 4

    def option_tokens(self, arrays: dict[str, np.ndarray], start: int, stop: int) -> list[int]:
        return [*super().option_tokens(arrays, start, stop), int(arrays["next_ids"][stop - 1])]

    def _from_colon(self, scored: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Tell which of the options' tokens are a colon or lie behind one. An opening colon does not count."""
        firsts = ragged.offsets_of(sizes)[:-1]
        colons = np.cumsum(scored == self.colon)
        return colons > np.repeat(colons[firsts], sizes)

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        counts = spans.option_counts
        sizes = spans.option_ends - spans.options - 1
        splice = Splice(ids)
        last = spans.options[ragged.offsets_of(counts)[:-1]] - 1  # of each question's own tokens
        splice.replace(spans.records, self._openings(spans, len(ids)))
        splice.drop(np.concatenate([spans.questions, last, spans.option_ends - 1, spans.option_ends]))
        splice.replace(spans.options, np.repeat(ids[last], counts)[:, None])
        splice.replace(spans.decides, [[self.frame.filler]] * len(counts))
        tokens, at = splice.result()
        starts = at[spans.options]
        placed = Spans(at[spans.records], at[spans.questions], at[spans.decides], starts, starts + sizes - 1, counts)
        arrays = super().arrange(tokens, placed, kinds).arrays
        arrays["next_ids"] = np.full(len(tokens), IGNORE)
        arrays["option_keys"] = np.zeros(len(tokens), np.int64)
        arrays["is_description"] = np.zeros(len(tokens), np.int64)
        slots = ragged.ranges(starts, sizes)
        scored = ids[ragged.ranges(spans.options + 1, sizes)]
        arrays["next_ids"][slots] = scored
        if not self.prompt.weighs_evenly:
            arrays["is_description"][slots] = self._from_colon(scored, sizes)
        asked = splitmix(keys_of(ids, spans.questions + 1, last - spans.questions) + kinds.astype(np.uint64))
        keys = splitmix(np.repeat(asked, counts) + keys_of(ids, spans.options + 1, sizes))
        arrays["option_keys"][placed.option_ends] = keys.view(np.int64)
        return Arranged(arrays, placed)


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
