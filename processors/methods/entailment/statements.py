"""Turns an English yes-or-no question into the claim that its answer is yes."""

import re

_PRESENT = "is|are|does|do|has|have"
_OTHER = "was|were|did|had|can|could|may|might|must|shall|should|will|would"
_SENTENCE_BREAK = re.compile(r"(?<=[.!] )(?=[A-Z])|(?<=\n)")
_VERB = re.compile(rf"(?:^|(?<=[,:;] ))(?:(?P<present>{_PRESENT})|(?P<other>{_OTHER})) +(?=\S)", re.IGNORECASE)
_PRONOUN = "I|you|he|she|it|we|they|there|(?:this|that)(?= be )"
_SUBJECT = re.compile(rf"(?:{_PRONOUN}|(?:the|an?|this|that|these|those|any)(?: \w+['’]s)? \S+) ", re.IGNORECASE)


def as_statement(text: str) -> str:
    """Return the text with its one question as a statement. Any other text stays as it is.

    A verb in the present only marks the question, so it is left out, and the subject need not be found. Any other
    verb carries a tense or a duty, so it moves behind the subject, if that is plain to see.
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
