"""How a question's instructions and options become hypotheses."""

import re

from jev_dataset.records.questions import Question
from jev_dataset.records.values import loads

from ...layouts.bias import BiasShares, merely_count
from ...layouts.prompts import Prompt
from ...layouts.rendering import is_empty, render
from .statements import as_statement

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[^\W\d_])[_-](?=[^\W\d_])")


def _descriptions(question: Question) -> list[str]:
    values = [loads(text or "null") for text in question.descriptions]
    return ["" if is_empty(value) else render(value).strip() for value in values]


class HypothesisPrompt(Prompt):
    """A hypothesis is the instructions, a space, and the option. A noul's options add only their descriptions."""

    name = "entailment"
    marker_tokens = ()
    starts_with_bos = False
    words_whole_questions = True
    bias_shares = BiasShares(bare=0.3, described=0.8, score=0.8, noul=0.5)

    def question(self, question: Question) -> str:
        asked = loads(question.instructions or "null")
        return "" if asked is None else render(asked).strip()

    def options(self, question: Question) -> list[str]:
        return self._spaced(question, _descriptions(question) if question.type == "noul" else super().options(question))

    def names(self, question: Question) -> list[str]:
        """Return, for each option, the end of a second hypothesis, or "" if it has only one."""
        return [""] * len(question.options)

    def _spaced(self, question: Question, texts: list[str]) -> list[str]:
        space = " " if self.question(question) else ""
        return [space + text.strip() if text.strip() else "" for text in texts]


class ClaimPrompt(HypothesisPrompt):
    """Each hypothesis makes one claim, since that is what an NLI model has learnt to judge.

    So a noul's question becomes a statement, and an option's name and its description are a hypothesis each.
    """

    name = "claims"
    bias_shares = BiasShares(bare=0.3, described=0.3, score=0.6, noul=0.5)

    def question(self, question: Question) -> str:
        text = super().question(question)
        return as_statement(text) if question.type == "noul" and not any(_descriptions(question)) else text

    def options(self, question: Question) -> list[str]:
        if question.type != "choice":
            return super().options(question)
        return self._spaced(question, [text or name for name, text in zip(question.options, _descriptions(question))])

    def names(self, question: Question) -> list[str]:
        descriptions = _descriptions(question)
        are_distinct = len(set(self.options(question))) == len(descriptions)
        if question.type != "choice" or (merely_count(question.options) and are_distinct):
            return super().names(question)
        pairs = zip(question.options, descriptions)
        return self._spaced(question, [_WORD_BREAK.sub(" ", name) * (text not in ("", name)) for name, text in pairs])
