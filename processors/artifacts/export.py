"""The files of an export that describe it: for `Predictor`, for other programs, and for people."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from jev_dataset.records.questions import Question, parse_question
from jev_dataset.records.values import loads

from ..backbones import Kind, check_version, reading
from ..encoding.assembly import Settings
from ..encoding.columns import Rename
from ..encoding.prompts import render

GRAPH = "model.onnx"
TOKENIZER = "tokenizer.json"
_VERSION = 1
_OPEN_VERSION = 2  # of an export that has no questions built in
MOST_TOKENS = 1 << 16  # that the tokenizer passes on; the graph must see that a state is too long
_TEXT = "one line for each column, as `name: value`, in this order; an empty cell is an empty value"
_README = """# A decision model as ONNX

It needs only `pip install onnxruntime tokenizers`. Run this in the model's folder:

```python
import json
import numpy as np, onnxruntime, tokenizers

tokenizer, session = tokenizers.Tokenizer.from_file("tokenizer.json"), onnxruntime.InferenceSession("model.onnx")
labels = [each for each in json.load(open("labels.json", encoding="utf-8")) if each[0] is not None]
batch = tokenizer.encode_batch(["Your text", "Another text"])
ids, mask = np.array([(each.ids, each.attention_mask) for each in batch], np.int64).swapaxes(0, 1)
probabilities, needs_review, familiarity = session.run(None, {"input_ids": ids, "attention_mask": mask})[:3]
print([(question, option, float(share)) for (question, option), share in zip(labels, probabilities[0])])
print(dict(zip(dict(labels), needs_review[0].tolist())), familiarity[0])
```

Each output has a row for each text.

- `probabilities` has a column for each `[question, option]` pair in `labels.json`, and each question's sum to 1. A
  yes/no question has the options `false` and `true`, and a score's options are the indices of its levels.
- `needs_review` has a column for each question, in the same order. It is false only where a measured threshold vouches
  for the answer, so it is always true in a model that has none.
- `familiarity` is the share of held-out texts that were less like the training data, or NaN if the model cannot tell.

The temperature is built in, the tokenizer pads by itself, and the graph cuts long texts as in training.

If the model has a score, or reads several columns of a table, `labels.json` ends with one more entry, `[null, {...}]`.
Its `levels` name each score's levels, and its `state` lists the columns. Write such a state as one `name: value` line
for each column.
"""
_OPEN_README = """# A decision model as ONNX

It answers any question. Open this folder with jev-dataset's `Predictor.from_pretrained`, `predict` or `serve`, which
then import neither torch nor transformers.

The graph only scores texts. Wording them, taking the model's bias out, the temperatures and `needs_review` are the
work of `Predictor`, so the graph alone does not give the model's answers.
"""


def layout_of_export(folder: Path) -> str | None:
    """Return the layout of an export that answers any question, or None if its questions are built in."""
    if not (path := folder / Kind.EXPORT.value).exists():
        raise FileNotFoundError(f"{folder} is an export of an earlier release, which has no policy; export it again")
    with reading(path) as saved:
        is_open = check_version(path, saved, _OPEN_VERSION) == _OPEN_VERSION
        return saved["settings"]["option_layout"] if is_open else None


@dataclass
class Description:
    """
    Attributes:
        questions: Those that are built in, in the order of the graph's columns.
        prompt: The name of the prompt, which decides how an object is written as text.
        limit, frame: The most tokens that the graph reads, and how many of them the tokenizer adds to a state's own.
        cut: What the policy calls a state that passes the limit.
        blank_ids, blank_content: The tokens that show nothing, and how many others an empty state has.
    """

    questions: dict[str, Any]
    prompt: str
    limit: int
    frame: int
    cut: str
    vocabulary: int
    unknown_id: int
    blank_ids: list[int]
    blank_content: int

    def parsed(self) -> list[Question]:
        return [parse_question(name, question) for name, question in self.questions.items()]

    @classmethod
    def read(cls, folder: Path) -> "Description":
        with reading(folder / Kind.EXPORT.value) as saved:
            return msgspec.convert(saved, cls)

    def save(self, folder: Path, columns: list[str] | None) -> None:
        """Write the files. `columns` are those of a state that has several."""
        questions = self.parsed()
        labels: list[Any] = [[question.name, option] for question in questions for option in question.options]
        scores = [question for question in questions if question.type == "score"]
        levels = {score.name: [render(loads(text or "null")) for text in score.descriptions] for score in scores}
        if levels or columns:  # programs that pair the entries with the columns never reach it
            labels.append([None, {"levels": levels, "state": columns and {"columns": columns, "text": _TEXT}}])
        for name, content in {
            "labels.json": labels,
            Kind.EXPORT.value: {"format_version": _VERSION, **asdict(self)},
        }.items():
            (folder / name).write_text(json.dumps(content, ensure_ascii=False) + "\n", encoding="utf-8")
        (folder / "README.md").write_text(_README, encoding="utf-8")


@dataclass
class OpenDescription:
    """What an export that answers any question keeps of its processor, and of the settings of its tokenizer."""

    settings: Settings
    prompt: dict[str, Any]
    markers: list[int]
    renames: list[Rename]
    special_ids: list[int]
    unknown_id: int | None
    pad_id: int | None
    has_token_types: bool

    @classmethod
    def read(cls, folder: Path) -> "OpenDescription":
        with reading(folder / Kind.EXPORT.value) as saved:
            return msgspec.convert(saved, cls)

    def save(self, folder: Path) -> None:
        saved = {"format_version": _OPEN_VERSION, **asdict(self)}
        (folder / Kind.EXPORT.value).write_text(json.dumps(saved, ensure_ascii=False) + "\n", encoding="utf-8")
        (folder / "README.md").write_text(_OPEN_README, encoding="utf-8")


class TokenizerFile:
    """It stands in for a tokenizer of transformers, which would import torch, as far as encoding records needs one."""

    def __init__(self, backend: Tokenizer, about: OpenDescription) -> None:
        self.backend_tokenizer = backend
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.convert_ids_to_tokens = backend.id_to_token
        self.all_special_ids = about.special_ids
        self.unk_token_id = about.unknown_id
        self.pad_token_id = about.pad_id
        self._has_types = about.has_token_types

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(self, *texts: str, **_: object) -> dict[str, list[int]]:
        encoding = self.backend_tokenizer.encode(*texts)
        types = {"token_type_ids": encoding.type_ids} if self._has_types else {}
        return {"input_ids": encoding.ids, "special_tokens_mask": encoding.special_tokens_mask, **types}
