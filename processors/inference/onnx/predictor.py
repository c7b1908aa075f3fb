"""What `Predictor.from_pretrained` gives for an export."""

import os
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import xxhash
from huggingface_hub import snapshot_download

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike
from jev_dataset.records.values import Json

from ...decisions.policy import POLICY_FILE, Policy
from ...decisions.trained_on import TrainedOn
from ...encoding.frequencies import FREQUENCIES_FILE
from ...encoding.questions import QuestionSet
from ...options import Opening
from ..documents import read_documents
from ..predictor import Predictor
from ..scorers.onnx import OnnxScorer
from .folder import GRAPH

_FILES = (f"{GRAPH}*", "*.json", "README.md")


class _HasNoModel(AttributeError, ValueError):
    pass


class ExportPredictor(Predictor):
    scorer: OnnxScorer
    poor_advice = "another model"

    def __init__(self, name: PathLike, opening: Opening) -> None:
        given = [*opening.loading.weights, *opening.encoding, *["device"] * (opening.device not in (None, "cpu"))]
        if given:
            raise ValueError(f"{name} is an export, which runs as it was made, so it takes no {setting(min(given))}")
        location: dict[str, Any] = dict(opening.hub.location())
        subfolder = location.pop("subfolder", "")
        folder = (
            name if os.path.isdir(name) else snapshot_download(os.fspath(name), allow_patterns=list(_FILES), **location)
        )
        self._folder = Path(folder, subfolder)
        self.budget = budget = opening.token_budget
        self.name, self.scorer = os.path.basename(os.path.abspath(name)), OnnxScorer(self._folder, budget)
        self.question_set, self._policy = QuestionSet.read(self._folder), Policy.read(self._folder)
        self.documents = {file: text for file, text in read_documents(self._folder).items() if file == FREQUENCIES_FILE}

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("model", "processor"):
            raise _HasNoModel(f"{self.name} is an export, and this needs the model that it was made from")
        raise AttributeError(name)

    @property
    def trained_on(self) -> TrainedOn:
        return TrainedOn.read(self._folder)

    @property
    def place(self) -> str:
        return str(self._folder)

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy = replace(policy)

    def fingerprint(self) -> Json:
        return xxhash.xxh3_64_hexdigest((self._folder / GRAPH).read_bytes())

    def with_budget(self, budget: int) -> Predictor:
        other = self.copy()
        other.budget, other.scorer = budget, OnnxScorer(self._folder, budget)
        return other

    def policy_files(self, folder: Path, policy: Policy) -> dict[str, str | bytes]:
        if not find_spec("onnx"):
            raise OSError("writing a policy into an export needs onnx: pip install onnx")
        from .decisions import with_decisions

        return {GRAPH: with_decisions(folder / GRAPH, policy, self.scorer.about), POLICY_FILE: policy.to_json()}

    def save_pretrained(self, directory: PathLike) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in _FILES for path in self._folder.glob(pattern)):
            if not Path(directory).samefile(self._folder):
                shutil.copyfile(path, Path(directory, path.name))
        for name, content in self.policy_files(Path(directory), self.policy).items():
            Path(directory, name).write_bytes(content.encode() if isinstance(content, str) else content)
