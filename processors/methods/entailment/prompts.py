"""How a question's instructions and options become hypotheses."""

import re
from dataclasses import dataclass

from jev_dataset.records.questions import Question
from jev_dataset.records.values import Json, loads

from ...layouts.bias import merely_count
from ...layouts.prompts import Prompt
from ...layouts.rendering import is_empty, render
from .statements import as_statement, without_verb

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[^\W\d_])[_-](?=[^\W\d_])")


def _descriptions(question: Question) -> list[str]:
    values = [loads(text or "null") for text in question.descriptions]
    return ["" if is_empty(value) else render(value).strip() for value in values]


@dataclass
class HypothesisPrompt(Prompt):
    """A hypothesis is the instructions, a space, and the option. A noul's options add only their descriptions.

    Each makes one claim, since that is what an NLI model has learnt to judge. So an option's name and its description
    are a hypothesis each, and an option takes the place of a template's `{}`.

    Attributes:
        state_prefix: A `CrossEncoder`'s default prompt. The other settings keep an earlier release's wording.
        reads_stems: Names such as `sol1` and `sol2` are hypotheses, although they merely count.
        drops_verbs: A noul's question goes through `without_verb`.
        keeps_braces: No instructions are a template.
    """

    name = "entailment"
    marker_tokens = ()
    starts_with_bos = False
    words_whole_questions = True

    state_prefix: str = ""
    reads_stems: bool = False
    drops_verbs: bool = False
    keeps_braces: bool = False

    def state(self, value: Json) -> str:
        return self.state_prefix + render(value)

    def _parts(self, question: Question) -> tuple[str, str]:
        """Return what a question's hypotheses start with, and the rest of them with `{}` for the option.

        A template is parted before the word that holds its `{}`, so that the parts have the whole text's tokens.
        """
        asked = loads(question.instructions or "null")
        text = "" if asked is None else render(asked).strip()
        is_template = isinstance(asked, str) and text.count("{}") == 1 and "?" not in text
        if is_template and question.type != "noul" and not self.keeps_braces:
            shared = text.partition("{}")[0].rpartition(" ")[0].rstrip()
            return shared, text[len(shared) :]
        if question.type == "noul" and not any(_descriptions(question)):
            text = without_verb(text) if self.drops_verbs else as_statement(text)
        return text, " {}" if text else "{}"

    def question(self, question: Question) -> str:
        return self._parts(question)[0]

    def options(self, question: Question) -> list[str]:
        texts = _descriptions(question)
        if question.type == "score":
            texts = super().options(question)
        elif question.type == "choice":
            texts = [text or name for name, text in zip(question.options, texts)]
        return self._filled(question, texts)

    def names(self, question: Question) -> list[str]:
        """Return, for each option, the name that is a hypothesis beside its description, if it has both."""
        count = len(question.options)
        are_counted = merely_count(question.options, not self.reads_stems)
        if question.type != "choice" or (are_counted and len(set(self.options(question))) == count):
            return [""] * count
        pairs = zip(question.options, _descriptions(question))
        names = ["" if text in ("", name) else _WORD_BREAK.sub(" ", name) for name, text in pairs]
        return self._filled(question, names)

    def _filled(self, question: Question, texts: list[str]) -> list[str]:
        _, rest = self._parts(question)
        return [rest.replace("{}", text.strip()) if text.strip() else "" for text in texts]
