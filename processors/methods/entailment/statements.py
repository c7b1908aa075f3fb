"""Turns an English yes-or-no question into the claim that its answer is yes."""

import re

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
