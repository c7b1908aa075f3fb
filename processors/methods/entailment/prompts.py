"""How a question's instructions and options become hypotheses."""

import re

from jev_dataset.records.questions import Question
from jev_dataset.records.values import loads

from ...layouts.bias import merely_count
from ...layouts.prompts import Prompt
from ...layouts.rendering import is_empty, render
from .statements import as_statement

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[^\W\d_])[_-](?=[^\W\d_])")


def _descriptions(question: Question) -> list[str]:
    values = [loads(text or "null") for text in question.descriptions]
    return ["" if is_empty(value) else render(value).strip() for value in values]


class HypothesisPrompt(Prompt):
    """A hypothesis is the instructions, a space, and the option. A noul's options add only their descriptions.

    Each makes one claim, since that is what an NLI model has learnt to judge. So a noul's question becomes a statement,
    and an option's name and its description are a hypothesis each.
    """

    name = "entailment"
    marker_tokens = ()
    starts_with_bos = False
    words_whole_questions = True

    def question(self, question: Question) -> str:
        asked = loads(question.instructions or "null")
        text = "" if asked is None else render(asked).strip()
        return as_statement(text) if question.type == "noul" and not any(_descriptions(question)) else text

    def options(self, question: Question) -> list[str]:
        texts = _descriptions(question)
        if question.type == "score":
            texts = super().options(question)
        elif question.type == "choice":
            texts = [text or name for name, text in zip(question.options, texts)]
        return self._spaced(question, texts)

    def names(self, question: Question) -> list[str]:
        """Return, for each option, the name that is a hypothesis beside its description, if it has both."""
        count = len(question.options)
        if question.type != "choice" or (merely_count(question.options) and len(set(self.options(question))) == count):
            return [""] * count
        pairs = zip(question.options, _descriptions(question))
        names = ["" if text in ("", name) else _WORD_BREAK.sub(" ", name) for name, text in pairs]
        return self._spaced(question, names)

    def _spaced(self, question: Question, texts: list[str]) -> list[str]:
        space = " " if self.question(question) else ""
        return [space + text.strip() if text.strip() else "" for text in texts]
