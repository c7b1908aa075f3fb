"""How a question's instructions and options become hypotheses."""

import re
from dataclasses import dataclass

from jev_dataset.records.questions import Question
from jev_dataset.records.values import Json, loads

from ...encoding.layout import merely_count
from ...encoding.prompts import Prompt, is_empty, render

_PRESENT = "is|are|does|do|has|have"
_OTHER = "was|were|did|had|can|could|may|might|must|shall|should|will|would"
_PLAIN_QUESTION = re.compile(
    rf"(?P<verb>(?i:is|are|does|has|{_OTHER})) "
    r"(?P<subject>he|she|it|they|there|th(?:is|at)(?= (?:an?|the|be) | \w+\?)|the \w+(?= (?:an? |the |be )?\w+\?)) "
    r"(?P<rest>[\w '\"-]+)\?"
)
_UNSURE = re.compile(r"\b(?:any\w*|ever|yet|at all|not|either|and|or|but|who)\b", re.IGNORECASE)
_SENTENCE_BREAK = re.compile(r"(?<=[.!] )(?=[A-Z])|(?<=\n)")
_VERB = re.compile(rf"(?:^|(?<=[,:;] ))(?:(?P<present>{_PRESENT})|(?P<other>{_OTHER})) +(?=\S)", re.IGNORECASE)
_PRONOUN = "I|you|he|she|it|we|they|there|(?:this|that)(?= be )"
_SUBJECT = re.compile(rf"(?:{_PRONOUN}|(?:the|an?|this|that|these|those|any)(?: \w+['’]s)? \S+) ", re.IGNORECASE)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[^\W\d_])[_-](?=[^\W\d_])")


def as_statement(text: str) -> str:
    """Return a question with its verb behind its subject, if the subject's end is certain. Any other text stays.

    That is so for a pronoun, and for "the" with one word where just one more is left. Words such as "any" and "not"
    mean something else in a statement, and one such as "or" may start a second question.
    """
    parts = _PLAIN_QUESTION.fullmatch(text)
    if not parts or _UNSURE.search(text):
        return text
    subject = parts["subject"]
    return f"{subject[0].upper()}{subject[1:]} {parts['verb'].lower()} {parts['rest']}."


def without_verb(text: str) -> str:
    """Return a question as the models of processor format 4 read it, which may not be what it means.

    A verb in the present is left out, and any other moves behind the likely subject.
    """
    if text.count("?") != 1:
        return text
    asked, _, after = text.partition("?")
    *before, sentence = _SENTENCE_BREAK.split(asked)
    verb = _VERB.search(sentence)
    if not verb:
        return text
    claim = sentence[verb.end() :]
    if verb["other"]:
        subject = _SUBJECT.match(claim)
        if not subject:
            return text
        claim = f"{subject[0]}{verb['other'].lower()} {claim[subject.end() :]}"
    if not verb.start():
        claim = claim[0].upper() + claim[1:]
    return "".join([*before, sentence[: verb.start()], claim, ".", after])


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
