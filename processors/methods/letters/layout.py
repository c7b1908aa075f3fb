"""The letters layout: the prompt of transformers' `pipeline("decision")`, with the state shared between questions.

The pipeline tokenizes each whole prompt. To get the same ids from parts, a part ends only where no token can span the
join: after a letter or a digit, or before the first letter of a line. So the state's closing punctuation goes with each
question. The chat template's tokens, the letters and the last line are put in by the collator, after any shuffle.
"""

import json
import re
import string
import unicodedata
from datetime import datetime
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from jev_dataset.records.questions import KINDS, Question
from jev_dataset.records.values import Json, loads

from ... import ragged
from ...backbones import DECISION_FILE, UnsupportedBackbone, find_file, read_json
from ...encoding.layout import Arranged
from ...encoding.prompts import Context, Prompt
from ...encoding.spans import CHOICE, NOUL, Frame, Spans, Splice
from ...options import Hub
from ..likelihood.layout import ANCHOR, LanguageLayout, LanguagePrompt

_LETTERS = list(string.ascii_uppercase)
_WORDS = ["Yes", "No"]
_LONGEST_JOIN = 256
_LONGEST_LEAD = 8
_SEPARATE = ("\ue000", f"{ANCHOR}\n")  # no token of a state spans their end
_STARTS = ("Hello", " hello", "\nhello", '"Hello', "{", "1", "is")  # how a state may start
_CLOSINGS = [*string.punctuation, " ", "  ", "\t", "\r", "\n", "\n\n", "\u3002", "\u201d"]
_UNCUT = 2048
_NEXT_LINE = "A"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_BASE_TEMPLATE = "{{ bos_token or '' }}{{ messages[0].content }}\nAnswer:{{ '\\n' }}"


def _text(value: Json) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _with_fixed_date(template: str | dict[str, str]) -> str | dict[str, str]:
    """Write today's date into a template that asks for it, so that a saved model's prompt stays as it learnt it."""
    if isinstance(template, dict):
        return {name: str(_with_fixed_date(text)) for name, text in template.items()}
    return _TODAY.sub(lambda call: json.dumps(datetime.now().strftime(call[2])), template)


def _last_word_end(text: str) -> int:
    places = range(len(text), max(0, len(text) - _LONGEST_JOIN), -1)
    return next((at for at in places if unicodedata.category(text[at - 1])[0] in "LNM"), places.stop)


class LettersPrompt(LanguagePrompt):
    """`labels` are those of a model's own `decision.json`. `bind` learns the rest from the chat template.

    A model of an earlier release `joins_only_spaces`: it learnt a state's start as a whole text's, unless white space
    comes before it.
    """

    name = "letters"

    def __init__(self, labels: dict[str, list[str]] | None = None, joins_only_spaces: bool = False) -> None:
        self.labels = labels or {}
        self.joins_only_spaces = joins_only_spaces
        self._anchor = ""
        self._lead = ""
        self._strips = False
        self._ends_whole = False  # whether a line end never joins what is before it, so that a state keeps its end

    def labels_of(self, kind: str) -> list[str]:
        return self.labels.get(kind) or (_WORDS if kind == "noul" else _LETTERS)

    @staticmethod
    def wrapping(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str, bool]:
        """Return the chat template's text before a message and after it, and whether it strips the message."""

        def wrapped(content: str) -> str:
            options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
            return tokenizer.apply_chat_template([{"role": "user", "content": content}], **options)

        opening, _, after = wrapped("Hello\ue000.").partition("Hello\ue000.")
        return opening, after, wrapped(" x") == wrapped("x")

    def bind(self, tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], str]:
        """Return the template's ids before a state, and its text after a question."""

        def ids(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False)

        def as_text(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

        opening, after, self._strips = self.wrapping(tokenizer)
        closed = (ANCHOR + sign for sign in _CLOSINGS)
        are_apart = all(ids(f"{text}\n\n{_NEXT_LINE}")[: len(ids(text))] == ids(text) for text in closed)
        self._ends_whole = are_apart and not self.joins_only_spaces
        spaces = opening[len(opening.rstrip()) :]
        plain = [(ANCHOR, spaces), ("", spaces), ("", "")][0 if spaces else 2 :]
        signs = opening[max(_last_word_end(opening), len(opening) - _LONGEST_LEAD) :]
        # The close of the template's opening may share a token with the state's start. And behind a special token, a
        # state must not get the space that some tokenizers put before a whole text.
        others = [(ANCHOR, signs[start:]) for start in range(len(signs))]
        others += [(anchor, "") for anchor in _SEPARATE if tokenizer.unk_token_id not in ids(anchor)]
        for starts, joins in [(_STARTS, plain + others)] * (not self.joins_only_spaces) + [(_STARTS[:1], plain)]:
            for anchor, lead in joins:
                words = [as_text(anchor + lead + start)[len(as_text(anchor)) :] for start in starts]
                frame = ids(opening + "Hello")[: -len(words[0])]
                if all(frame + word == ids(opening + start) for start, word in zip(starts, words)):
                    self._anchor = anchor
                    self._lead = lead
                    return frame, after
        return ids(opening), after

    def contexts(self) -> tuple[Context, Context, Context]:
        return (self._anchor, ""), (ANCHOR, _NEXT_LINE), (ANCHOR, _NEXT_LINE)

    def _split(self, state: Json) -> tuple[str, str]:
        text = _text(state).lstrip() if self._strips else _text(state)
        text = self._lead + text
        end = len(text) if self._ends_whole else _last_word_end(text)
        return text[:end], text[end:] + "\n\n" * bool(text != self._lead or not self._strips)

    def state(self, value: Json) -> str:
        return self._anchor + self._split(value)[0]

    def join(self, state: Json) -> str:
        return ANCHOR + self._split(state)[1]

    def question(self, question: Question) -> str:
        asked = _text(loads(question.instructions or "null"))
        described = (loads(text or "null") for text in question.descriptions)
        has_lines = any(self.option(question.type, *option) for option in zip(question.options, described))
        return asked + "\n" * bool(asked or not has_lines) + _NEXT_LINE

    def option(self, kind: str, name: str, description: Json) -> str:
        text = _text(description)
        if kind == "noul" and not text:
            text = name * (self.labels_of(kind) != _WORDS)
            return text and f"{ANCHOR} {text}\n{_NEXT_LINE}"
        text = f"{name}: {text}" if kind == "choice" and text else name if kind == "choice" else text
        return f"{ANCHOR} {text}\n{_NEXT_LINE}"

    def last_line(self, kind: str, count: int) -> str:
        labels = self.labels_of(kind)[:count]
        if kind == "noul":
            return f"Answer {labels[0]} or {labels[1]} only."
        noun = "letter" if labels == _LETTERS[:count] else "label"
        thing = "option" if kind == "choice" else "level"
        return f"Answer with the {noun} of the {thing} that fits best ({labels[0]} to {labels[-1]}) only."


class Letters(LanguageLayout):
    """It adds `letter_ids`, each option's label as a token. A noul shows "true" first, and keeps its slots' order."""

    too_long_advice = "shorten the question"
    poor_advice = "a larger model, or the likelihood layout, since small models cannot answer by letter"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt | None = None) -> None:
        self.prompt = prompt = prompt if isinstance(prompt, LettersPrompt) else LettersPrompt()
        tokenizer.chat_template = _with_fixed_date(tokenizer.chat_template or _BASE_TEMPLATE)
        before, after = prompt.bind(tokenizer)
        self.frame = Frame(tuple(before), (), tokenizer.eos_token_id or 0)

        def ids(text: str, context: str = "") -> list[int]:
            whole, dropped = (
                tokenizer.encode(spelled, add_special_tokens=False, split_special_tokens=False)
                for spelled in (context + text, context)
            )
            return whole[len(dropped) :]

        labels = list(map(prompt.labels_of, KINDS))
        line = f"{ANCHOR}\n"
        self.most_options = np.array(list(map(len, labels)))
        self._answers = [[ids(label) for label in of_kind] for of_kind in labels]
        self._unknown = tokenizer.unk_token_id
        self._shown = [
            [ids(label + ".:"[kind == NOUL], line) for label in of_kind] for kind, of_kind in enumerate(labels)
        ]
        self._endings = [
            [
                ids(prompt.last_line(name, max(count, 2 * (name == "noul"))) + after, line)
                for count in range(1, len(of_kind) + 1)
            ]
            for name, of_kind in zip(KINDS, labels)
        ]

    @classmethod
    def settings_for(
        cls, name: str, tokenizer: PreTrainedTokenizerBase, positions: int | None, hub: Hub
    ) -> dict[str, Any]:
        """Return the defaults. A new model answers a noul with A or B, which is what llama.cpp reads."""
        is_new = not find_file(name, DECISION_FILE, hub)
        labels = {"noul": _LETTERS[:2]} if is_new else read_json(name, DECISION_FILE, hub).get("labels")
        settings = super().settings_for(name, tokenizer, positions, hub)
        return {**settings, "max_option": _UNCUT, "prompt": LettersPrompt(labels)}

    @classmethod
    def untrained_settings(cls, name: str, hub: Hub) -> dict[str, Any]:
        """Keep the labels with which the pipeline asks this model."""
        return {"prompt": LettersPrompt(read_json(name, DECISION_FILE, hub).get("labels"))}

    def reorders(self, kinds: np.ndarray) -> np.ndarray:
        return kinds == CHOICE

    def _labels(self, counts: np.ndarray, kinds: np.ndarray) -> list[tuple[int, int]]:
        """Return each option's type, and the number of its label."""
        option_kinds = np.repeat(kinds, counts)
        numbers = ragged.ranges(counts * 0, counts)
        numbers = np.where(option_kinds == NOUL, 1 - numbers, np.minimum(numbers, self.most_options[option_kinds] - 1))
        return list(zip(option_kinds.tolist(), numbers.tolist()))

    def _ending(self, counts: np.ndarray, kinds: np.ndarray) -> list[list[int]]:
        return [self._endings[kind][min(count, len(self._endings[kind])) - 1] for kind, count in zip(kinds, counts)]

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        labels = np.array([len(self._shown[kind][number]) for kind, number in self._labels(counts, kinds)])
        lines = ragged.sums(options - 2 + labels * (options > 2), counts)
        endings = self._ending(counts, kinds)
        return np.maximum(1, states - 1 + self.frame.size) + instructions - 2 + lines + list(map(len, endings))

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        counts = spans.option_counts
        labels = self._labels(spans.option_counts, kinds)
        answers = [self._answers[kind][number] for kind, number in labels]
        if any(len(answer) != 1 or answer[0] == self._unknown for answer in answers):
            raise UnsupportedBackbone("the labels are not single tokens for this model; use the likelihood layout")
        # A noul's two lines change places. Its logits go to two slots of the last line, since it may have no lines.
        is_noul = np.repeat(kinds == NOUL, counts)
        sizes = spans.option_ends - spans.options + 1
        order = np.arange(len(sizes)) + is_noul * (1 - 2 * ragged.ranges(counts * 0, counts))
        ids = ids.copy()
        starts = spans.options.copy()
        ids[ragged.ranges(spans.options, sizes)] = ids[ragged.ranges(spans.options[order], sizes[order])]
        seconds = np.flatnonzero(is_noul)[1::2]
        starts[seconds] = starts[seconds - 1] + sizes[seconds]
        sizes = sizes[order]
        splice = Splice(ids)
        splice.replace(spans.records, self._openings(spans, len(ids)))
        splice.drop(np.concatenate([spans.questions, starts + sizes - 1]))
        shown = (self._shown[kind][number] for kind, number in map(labels.__getitem__, order))
        splice.replace(starts, [label * bool(size > 2) for label, size in zip(shown, sizes)])
        splice.replace(spans.decides, self._ending(counts, kinds))
        tokens, at = splice.result()
        records = at[spans.records]
        questions = at[spans.questions]
        decides = at[spans.decides + 1] - 1
        slots = np.where(
            is_noul, np.repeat(decides, counts) - 2 + ragged.ranges(counts * 0, counts), at[starts + sizes] - 1
        )
        arrays = (
            super()
            .arrange(tokens, Spans(records, questions, decides, questions, decides - 1, counts * 0 + 1), kinds)
            .arrays
        )
        arrays["letter_ids"] = np.zeros(len(tokens), np.int64)
        arrays["letter_ids"][slots] = [answer[0] for answer in answers]
        return Arranged(arrays, Spans(records, questions, decides, np.minimum(at[starts], slots), slots, counts))
