"""Answers as columns beside a table's own."""

from collections.abc import Collection, Mapping

import pyarrow as pa

from jev_dataset.display.terminal import note
from jev_dataset.errors import show
from jev_dataset.records.labels import as_text
from jev_dataset.records.values import JsonObject

from ..decisions.answers import Response, best_of

_ENDINGS = ("", "_probability", "_needs_review", "_review_reason")


class AnswerColumns:
    """For each question its answer, its probability, its need of review and why; and the cause, if any row was skipped.

    A name that the table has, in any letter case, is never used. `questions` gives each one's type.
    """

    def __init__(self, own: Collection[str], questions: Mapping[str, str], has_skips: bool) -> None:
        taken = {name.casefold() for name in own}

        def free(name: str, endings: Collection[str]) -> list[str]:
            while any((name + ending).casefold() in taken for ending in endings):
                name += "_predicted"
            taken.update((name + ending).casefold() for ending in endings)
            return [name + ending for ending in endings]

        self._of = {question: free(question, _ENDINGS) for question in questions}
        self._skipped = free("skipped", [""]) if has_skips else []
        self._is_text = {question: kind != "noul" for question, kind in questions.items()}
        types = {
            name: (pa.string() if is_text else pa.bool_(), pa.float64(), pa.bool_(), pa.string())
            for name, is_text in self._is_text.items()
        }
        fields = [field for question, names in self._of.items() for field in zip(names, types[question])]
        self.schema = pa.schema([*fields, *((name, pa.string()) for name in self._skipped)])
        self.names = self.schema.names
        if moved := [names[0] for question, names in self._of.items() if names[0] != question]:
            note(f"The table has columns of the questions' names, so the answers are in {show(moved)}.")

    def cells(self, response: Response) -> JsonObject:
        found: JsonObject = dict.fromkeys(self._skipped, response.get("skipped"))
        for question, names in self._of.items():
            if answer := response["answers"].get(question):
                best, probability = best_of(answer)
                best = as_text(best) if self._is_text[question] else best
                found.update(zip(names, (best, probability, answer.get("needs_review"), answer.get("review_reason"))))
            elif "skipped" in response:
                is_empty = response["skipped"].startswith("no state")
                found[names[2]], found[names[3]] = True, "empty" if is_empty else "uncalibrated"
        return found
