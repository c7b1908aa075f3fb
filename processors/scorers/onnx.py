"""Scores with an export, on onnxruntime and without torch."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from jev_dataset.errors import JevError, setting, show
from jev_dataset.io.outputs import PathLike, files_digest
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record, is_blank, to_table
from jev_dataset.records.values import Json, loads

from .. import ragged
from ..artifacts.export import GRAPH, MOST_TOKENS, TOKENIZER, Description, layout_of_export
from ..artifacts.folder import TRAINED_ON_FILE, Artifacts, Files
from ..artifacts.policy import Policy
from ..backbones import Kind
from ..encoding.columns import Columns, State
from ..encoding.identity import as_asked, from_asked, question_key
from ..encoding.prompts import KevPrompt, render, render_as_kev
from ..encoding.stats import TokenStats
from ..methods import method_of
from ..options import ModelArguments
from .base import HasNoModel, Logits, Scorer

_BUDGET = 1024  # tokens in one run
_PADDING = 32  # the most tokens of padding among them
_REQUESTS = 64  # the sets of questions that are cached
_END = 8 * MOST_TOKENS  # characters that are read at each end of a text
_FILES = [f"{GRAPH}*", "*.json", "README.md"]


def download_export(name: PathLike, model_args: ModelArguments) -> Path:
    """Return the folder of an export, and refuse options that it could not follow."""
    given = [*model_args.loading.weights, *model_args.encoding, *["device"] * (model_args.device not in (None, "cpu"))]
    if given:
        raise ValueError(f"{name} is an export, which runs as it was made, so it takes no {setting(min(given))}")
    location: dict[str, Any] = dict(model_args.hub.location())
    subfolder = location.pop("subfolder", "")
    files = [Path(subfolder, pattern).as_posix() for pattern in _FILES]
    folder = name if os.path.isdir(name) else snapshot_download(os.fspath(name), allow_patterns=files, **location)
    return Path(folder, subfolder)


def open_export(folder: Path, budget: int | None = None) -> "ExportScorer":
    """Return the scorer of an export, which is its method's own if it has no questions built in."""
    layout = layout_of_export(folder)
    return (layout and method_of(layout).export_scorer_class() or OnnxScorer)(folder, budget)


class ExportScorer(Scorer):
    """What all exports share: a graph on onnxruntime, a tokenizer file, and a folder."""

    def __init__(self, folder: Path, budget: int | None = None) -> None:
        self._checks: list[Callable[[], None]] = []
        self.budget: int = budget or _BUDGET
        self.place = os.fspath(folder)
        self.poor_advice = "another model"
        if not find_spec("onnxruntime"):
            raise OSError("an export runs on onnxruntime: pip install onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        options.log_severity_level = 3
        try:
            self.session = onnxruntime.InferenceSession(folder / GRAPH, options, ["CPUExecutionProvider"])
            self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        except Exception as error:  # neither library has a class for its errors
            raise ValueError(f"the export in {folder} is damaged: {error}") from None

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("model", "processor"):
            raise HasNoModel(f"{Path(self.place).name} is an export, and this needs the model that it was made from")
        raise AttributeError(name)

    @property
    def artifacts(self) -> Artifacts:
        return Artifacts.read(self.place)

    def fingerprint(self) -> Json:
        patterns = (f"{GRAPH}*", TOKENIZER, Kind.EXPORT.value)
        return files_digest(path for pattern in patterns for path in sorted(Path(self.place).glob(pattern)))

    def with_budget(self, budget: int) -> Scorer:
        return type(self)(Path(self.place), budget)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in _FILES if not folder.samefile(self.place) else ():
            for path in Path(self.place).glob(pattern):
                shutil.copyfile(path, folder / path.name)

    def policy_files(self, folder: Path, policy: Policy) -> Files:
        return {TRAINED_ON_FILE: None}  # no export holds the training states' hashes

    @contextmanager
    def interruptible(self, check: Callable[[], None]) -> Iterator[None]:
        self._checks.append(check)
        try:
            yield
        finally:
            self._checks.remove(check)

    def _run(self, outputs: list[str], inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        for check in self._checks:
            check()
        return self.session.run(outputs, {name: values.astype(np.int64) for name, values in inputs.items()})

    def _batches(self, sizes: np.ndarray) -> Iterator[np.ndarray]:
        order = np.argsort(-sizes, kind="stable")
        return (order[group] for group in ragged.in_groups(sizes[order].tolist(), self.budget, _PADDING))


class OnnxScorer(ExportScorer):
    """It answers the built-in questions, under any name and with their options in any order."""

    def __init__(self, folder: Path, budget: int | None = None) -> None:
        self.about = Description.read(folder)
        super().__init__(folder, budget)
        self._pad_id = self.tokenizer.padding["pad_id"]
        self._places = dict[str, dict[str, int]]()
        self.tokenizer.no_padding()
        self._questions = self.about.parsed()
        starts = ragged.offsets_of(np.array([len(question.options) for question in self._questions])).tolist()
        for question, start in zip(self._questions, starts):
            self._places[question_key(question)] = {name: at for at, name in enumerate(question.options, start)}
        self._render = render_as_kev if self.about.prompt == KevPrompt.name else render
        self._prepared = lru_cache(_REQUESTS)(self._prepare)

    def policy_files(self, folder: Path, policy: Policy) -> Files:
        """Return the graph with this policy built in, since it decides by itself."""
        if not find_spec("onnx"):
            raise OSError("writing a policy into an export needs onnx: pip install onnx")
        from .onnx_policy import with_decisions

        return {GRAPH: with_decisions(folder / GRAPH, policy, self.about), **super().policy_files(folder, policy)}

    def run(self, texts: Sequence[str], outputs: list[str]) -> tuple[list[np.ndarray], list[list[int]]]:
        """Return some outputs of the graph, and each text's ids."""
        texts = [text if len(text) <= 2 * _END else text[:_END] + text[-_END:] for text in texts]
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        sizes = np.array(list(map(len, ids)))
        results = []
        batches = list[np.ndarray]()
        for members in self._batches(sizes):
            mask = np.arange(max(1, sizes[members[0]])) < sizes[members, None]
            padded = np.full(mask.shape, self._pad_id, np.int64)
            padded[mask] = [token for member in members for token in ids[member]]
            results.append(self._run(outputs, {"input_ids": padded, "attention_mask": mask}))
            batches.append(members)
        order = np.argsort(np.concatenate(batches))
        return [np.concatenate(parts)[order] for parts in zip(*results)], ids

    def _columns_of(self, question: Question) -> list[int]:
        if (places := self._places.get(question_key(question))) is None:
            built_in = f"it has only {show(list(self.about.questions))}, as they were worded and with all their options"
            advice = f"export the model with other {setting('questions')}"
            raise JevError("not a question of this export", f"{built_in}; {advice}", question=question.name)
        return [places[option] for option in question.options]

    def _places_in(self, columns: Columns) -> np.ndarray:
        which, questions = columns.distinct_questions
        places = list(map(np.array, map(self._columns_of, questions)))
        return np.concatenate([places[number] for number in which])

    def _logits(self, states: list[Json], columns: Columns, places: np.ndarray) -> Logits:
        (logits, vectors), ids = self.run(list(map(self._render, states)), ["logits", "state_vector"])
        sizes = np.array(list(map(len, ids)))
        about = self.about
        lost = (sizes - about.limit).clip(0)
        unknown = np.array([id.count(about.unknown_id) for id in ids])
        counts = {"cut_texts": lost > 0, "cut_tokens": lost, "num_tokens": sizes - lost, "unknown_tokens": unknown}
        counts["unreadable_states"] = 10 * unknown > sizes - about.frame
        stats = TokenStats(processed=len(states), **{name: int(values.sum()) for name, values in counts.items()})
        described = [
            State(is_blank(state), about.cut * (size > about.limit), size - about.frame)
            for state, size in zip(states, sizes.tolist())
        ]
        records = np.repeat(ragged.owners(columns.question_counts), columns.option_counts)
        values = logits[records, places].astype(np.float64)
        answered = np.ones(len(columns.kinds), bool)
        return Logits(columns, values, answered, sizes - lost, stats, described, vectors=vectors)

    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """Score a table of records. The options are constants of the graph, so their order cannot matter."""
        columns = Columns(table)
        return self._logits(list(map(loads, columns.states)), columns, self._places_in(columns))

    def _prepare(self, asked: str) -> tuple[Columns, np.ndarray]:
        questions = from_asked(asked)
        return (columns := Columns(to_table([Record('""', questions, None)]))), self._places_in(columns)

    def score_one(self, record: Record) -> Logits | None:
        logits = self._logits([loads(record.state)], *self._prepared(as_asked(record.questions)))
        return None if logits.stats.losses() else logits

    def state_vectors(self, states: Sequence[str]) -> np.ndarray:
        parts = (states[at : at + _BUDGET] for at in range(0, len(states), _BUDGET))
        return np.concatenate(
            [self.run([self._render(loads(state)) for state in part], ["state_vector"])[0][0] for part in parts]
        )
