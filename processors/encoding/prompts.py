"""A prompt decides what a model reads: which tokens are the markers, whether bos comes first, and every word."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import Regex
from tokenizers.normalizers import Normalizer, Replace

from jev_dataset.records.questions import Question
from jev_dataset.records.values import Json, loads

from ..methods import METHODS

_NAME = "[A-Za-z0-9_]+"
Context = tuple[str, str]  # a text starts with the one and ends with the other, and their tokens are dropped


def _lines(value: dict[str, Json] | list[Json], margin: str) -> Iterator[str]:
    deeper = margin + "  "
    if isinstance(value, dict):
        for key, item in value.items():
            shown = "\n" + "\n".join(_lines(item, deeper)) if isinstance(item, dict | list) else f" {item}"
            yield f"{margin}{key}:{shown}"
    else:
        for item in value:
            shown = "\n".join(_lines(item, deeper)).strip() if isinstance(item, dict | list) else str(item)
            yield f"{margin}- {shown}"


def is_empty(value: Json) -> bool:
    """Tell whether a value gives a model nothing to read. Zero and false do give it something."""
    return value in (None, "", [], {})


def render(value: Json) -> str:
    """Return a value as a model reads it.

    Objects are `key: value` lines and lists are `- item` lines, nested by two spaces.
    """
    return "\n".join(_lines(value, "")) if isinstance(value, dict | list) else str(value)


def render_as_kev(value: Json, margin: str = "") -> str:
    """Render as `render`, except that null is nothing, and a list's item is stripped only on the left."""
    deeper = margin + "  "
    if isinstance(value, list):
        return "\n".join(f"{margin}- {render_as_kev(item, deeper).lstrip()}" for item in value)
    if isinstance(value, dict):
        gaps = ("\n" if isinstance(item, dict | list) else " " for item in value.values())
        return "\n".join(f"{margin}{key}:{gap}{render_as_kev(value[key], deeper)}" for key, gap in zip(value, gaps))
    return "" if value is None else str(value)


class Prompt:
    """K2-Type's prompt. Another one overrides what differs, and is listed in its method's `prompts`."""

    name = "k2-type"
    marker_tokens: tuple[str, ...] = tuple(f"reserved_special_token_{number}" for number in range(100, 105))
    starts_with_bos = True
    marker_in_limit = False  # whether `max_state` counts the state's marker
    state_prefix = ""  # survives any cut of the state
    state_suffix = ""  # and so does this
    words_whole_questions = False  # then `join`, `question` and `options` give the texts

    def contexts(self) -> tuple[Context, Context, Context] | None:
        """Return what the texts of a state, of instructions and of an option hold only to be tokenized rightly."""
        return None

    def join(self, state: Json) -> str:
        """Return what goes before each of a state's questions."""
        return ""

    def question(self, question: Question) -> str:
        return "" if question.instructions is None else self.instructions(loads(question.instructions))

    def options(self, question: Question) -> list[str]:
        descriptions = (None if text is None else loads(text) for text in question.descriptions)
        return [self.option(question.type, name, text) for name, text in zip(question.options, descriptions)]

    def state(self, value: Json) -> str:
        return render(value)

    def normalizers(self) -> list[Normalizer]:
        """Return what `state` does to a text apart from its prefix, for a tokenizer file that must do it alone."""
        return []

    def instructions(self, value: Json) -> str:
        return render(value)

    def option(self, kind: str, name: str, description: Json) -> str:
        """Return an option's text. A noul's options come here with the names "false" and "true"."""
        if kind == "score":
            return render(description)
        if is_empty(description):
            return name
        text = render(description)
        return f"{name}: {text.strip() if kind == 'noul' else text}"


class KevPrompt(Prompt):
    """Kev's markers are tokens that Qwen already has, and a text that spells such a token has its bars broken."""

    name = "kev"
    marker_tokens = ("<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>")
    starts_with_bos = False
    marker_in_limit = True

    def _broken(self, text: str) -> str:
        return re.sub(rf"<\|({_NAME})\|>", "<\u00a6\\1\u00a6>", text)

    def state(self, value: Json) -> str:
        return self._broken(render_as_kev(value))

    def normalizers(self) -> list[Normalizer]:
        opening = rf"<\|(?={_NAME}\|>)"
        closing = rf"<\u00a6{_NAME}\K\|>"
        return [Replace(Regex(opening), "<\u00a6"), Replace(Regex(closing), "\u00a6>")]

    def instructions(self, value: Json) -> str:
        return self.state(value)

    def option(self, kind: str, name: str, description: Json) -> str:
        if kind == "score":
            return self.state(description)
        shown = {"false": "no", "true": "yes"}[name] if kind == "noul" else name
        return self._broken(shown if description in (None, "") else f"{shown}: {render_as_kev(description)}")


DEFAULT_PROMPT = Prompt()


def prompt_of(described: Mapping[str, Any]) -> Prompt:
    """Return the prompt that a saved processor describes."""
    settings = {**described}
    name = settings.pop("name")
    for method in METHODS:
        if name in method.prompts:
            return method.prompt_class(name)(**settings)
    known = ", ".join(prompt for method in METHODS for prompt in method.prompts)
    raise ValueError(f"this processor has the prompt {name!r}, and this release knows {known}")
