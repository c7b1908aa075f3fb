"""What a model remembers of its training data: its questions, and how its table was read."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jev_dataset.errors import show, warn
from jev_dataset.io.outputs import PathLike
from jev_dataset.records.questions import Question, bare_question
from jev_dataset.records.schema import Split, in_parts
from jev_dataset.records.values import JsonObject
from jev_dataset.tables.asking import Known
from jev_dataset.tables.settings import TableSettings, settings_of

from ..backbones.files import find_file
from ..encoding.columns import Columns

QUESTIONS_FILE = "jev_questions.json"
_VERSION, _RECORDS, _FEW, _WARNINGS = 1, 1000, 1024, 5
Wording = tuple[str, str]  # a question's type, and its instructions as JSON text


def _wording(question: Question) -> Wording:
    return question.type, question.instructions or '""'


def _meaning(question: Question) -> tuple[Wording, list[tuple[str, str | None]]]:
    """The order of a choice's options does not make it another question."""
    return _wording(question), sorted(zip(question.options, question.descriptions))


@dataclass
class Memory:
    """`wordings` is None for a model that saw so many questions that it may well answer a new one."""

    known: Known = field(default_factory=Known)
    wordings: set[Wording] | None = None
    _warned: set[Wording] = field(default_factory=set)

    @classmethod
    def of(cls, datasets: Iterable[Split], table: TableSettings | None, most: int | None = None) -> "Memory":
        """The questions are a stable set if each name always asks the same, and they are few and repeat."""
        by_name: dict[str, Question] = {}
        wordings, asked, is_stable = set[Wording](), 0, True
        for data in datasets:
            for part in in_parts(itertools.islice(data.with_format("arrow").iter(_RECORDS), most and most // _RECORDS)):
                which, questions = Columns(part).asked()
                asked += len(which)
                for question in questions:
                    wordings.add(_wording(question))
                    is_stable = is_stable and _meaning(by_name.setdefault(question.name, question)) == _meaning(
                        question
                    )
                    is_stable = is_stable and len(by_name) <= _FEW
                if len(wordings) > _FEW:
                    return cls(Known(None, table))
        if not asked or (table is None and asked < 2 * len(wordings)):
            return cls(Known(None, table))
        stable: JsonObject = {name: bare_question(question) for name, question in by_name.items()}
        return cls(Known(stable if is_stable else None, table), wordings)

    @classmethod
    def read(cls, name: PathLike, **hub: Any) -> "Memory":
        """Empty for a model that has no such file."""
        if (path := find_file(name, QUESTIONS_FILE, **hub)) is None:
            return cls()
        saved = json.loads(Path(path).read_bytes())
        if (version := saved.get("format_version")) != _VERSION:
            raise ValueError(f"{path} has format version {version}; this release reads {_VERSION}")
        known = Known(saved["questions"], saved["table"] and settings_of(saved["table"]))
        return cls(known, saved["wordings"] and {(kind, text) for kind, text in saved["wordings"]})

    def save(self, folder: PathLike) -> None:
        table, wordings = self.known.table, self.wordings and sorted(self.wordings)
        saved = {"questions": self.known.questions, "table": table and table.to_dict(), "wordings": wordings}
        if any(saved.values()):
            text = json.dumps({"format_version": _VERSION, **saved}, indent=2, ensure_ascii=False)
            Path(folder, QUESTIONS_FILE).write_text(text + "\n", encoding="utf-8")

    def warn_of_new(self, columns: Columns) -> None:
        if self.wordings is None or len(self._warned) >= _WARNINGS:
            return
        for question in columns.asked()[1]:
            wording = _wording(question)
            if wording not in self.wordings and wording not in self._warned and len(self._warned) < _WARNINGS:
                self._warned.add(wording)
                warn(
                    f"The model was not trained on the question {show(question.name)} with this wording. It saw only "
                    f"{len(self.wordings):,} questions, so it may answer as if one of those had been asked."
                )

    def warn_of_fewer_options(self, columns: Columns) -> None:
        for question in columns.asked()[1] if self.known.questions else ():
            own: Any = (self.known.questions or {}).get(question.name, {})
            if question.type == own.get("type") == "choice" and set(question.options) < set(own["criteria"]):
                return warn(
                    f"Question {show(question.name)} offers {len(question.options):,} of the model's "
                    f"{len(own['criteria']):,} options, so it is easier here than in use. Give the table itself, and "
                    "not records made from it, to have it read with the model's options."
                )
