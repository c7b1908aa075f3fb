"""What a model's folder holds. Only this module reads and writes the files that stand beside the weights.

config.json, model.safetensors     the weights, which transformers or PEFT writes
jev_processor.json, tokenizer*     the processor, which writes itself
jev_policy.json                    temperatures, thresholds and familiarity
jev_questions.json                 the questions that repeat, and how the table was read
_jev_trained_on.json               hashes of the training states, which are never published
jev_ensemble.json, member-*/       in place of weights, for several models as one
label_frequencies.json, jev_run.json, README.md      documents, which play no part in the answers
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from jev_dataset.io.outputs import PathLike, staged_file, writing
from jev_dataset.records.questions import Question

from .. import migrations
from ..backbones import ENSEMBLE_FILE, Kind, check_version, find_file, reading
from ..encoding.identity import question_key, wording_of
from ..options import LOCAL, Hub
from .export import GRAPH
from .frequencies import FREQUENCIES_FILE
from .policy import POLICY_VERSION, Policy
from .questions import QUESTIONS_VERSION, QuestionSet
from .states import TRAINED_ON_VERSION, TrainedOn

POLICY_FILE = "jev_policy.json"
QUESTIONS_FILE = "jev_questions.json"
TRAINED_ON_FILE = "_jev_trained_on.json"  # `Trainer` pushes no file whose name starts with an underscore
# It pushes a checkpoint whole, apart from this folder, which `upload_folder` always leaves out.
_IN_CHECKPOINT = f".cache/huggingface/{TRAINED_ON_FILE}"
ENSEMBLE_VERSION = 1
RUN_FILE = "jev_run.json"
CARD = "README.md"
SPARE_CARD = "README.new.md"
Files = Mapping[str, str | bytes | None]  # by name, a file's content; None removes the file
# What a model, an adapter and a tokenizer are saved as. Any of these that an older model leaves behind would be loaded.
_MODEL_FILE = re.compile(
    r"(adapter_)?config\.json|adapter_model\.safetensors|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|restricted_bpe)\.json"
    r"|vocab\.txt|merges\.txt|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|chat_template\.jinja"
    r"|jev_(processor|questions|policy|ensemble)\.json|(label_frequencies|decision|generation_config|_jev_trained_on)\.json"
)
_EXPORT_FILES = (Kind.EXPORT.value, GRAPH, f"{GRAPH}.data", "labels.json")
_DESCRIPTIONS = ("config.json", ENSEMBLE_FILE, Kind.EXPORT.value)


def is_model_file(name: str) -> bool:
    return bool(_MODEL_FILE.fullmatch(name))


def read_questions(name: PathLike, hub: Hub = LOCAL) -> QuestionSet:
    if (path := find_file(name, QUESTIONS_FILE, hub)) is None:
        return QuestionSet()
    with reading(path) as saved:
        check_version(path, saved, QUESTIONS_VERSION)
        return QuestionSet.from_json(saved)


def read_trained_on(name: PathLike, hub: Hub = LOCAL) -> TrainedOn:
    """Read a model's training states. A published copy has none, so only an untrained one's is whole."""
    unpublished = Path(name, _IN_CHECKPOINT)
    if path := unpublished if unpublished.exists() else find_file(name, TRAINED_ON_FILE, hub):
        with reading(path) as saved:
            check_version(path, saved, TRAINED_ON_VERSION)
            return TrainedOn.from_json(saved)
    if path := find_file(name, QUESTIONS_FILE, hub):
        with reading(path) as saved:
            if saved.get("is_untrained"):
                return TrainedOn()
    if path := find_file(name, POLICY_FILE, hub):
        with reading(path) as saved:
            if earlier := migrations.trained_on_of(saved):
                return TrainedOn.from_json(earlier)
    return TrainedOn(is_whole=False)


def _read_policy(name: PathLike, hub: Hub, questions: QuestionSet) -> Policy:
    policy = Policy()
    version = 1
    if path := find_file(name, POLICY_FILE, hub):
        with reading(path) as saved:
            version = check_version(path, saved, POLICY_VERSION)
            migrations.upgrade_policy(saved, version)
            policy = Policy.from_json(saved)
    if version == 1 and (path := find_file(name, "config.json", hub)):
        with reading(path) as config:
            if "temperatures" in config:
                saved = json.loads(policy.to_json())
                keys = {asked.name: (question_key(asked), asked.type) for asked in questions.by_name().values()}
                migrations.add_calibration(saved, config, keys)
                policy = Policy.from_json(saved)
    return policy


def member_folder(number: int) -> str:
    return f"member-{number + 1}"


def ensemble_files(members: int) -> Files:
    return {ENSEMBLE_FILE: json.dumps({"format_version": ENSEMBLE_VERSION, "members": members}) + "\n"}


def read_members(name: PathLike, hub: Hub = LOCAL) -> list[str]:
    """Return the folders of an ensemble's members, within its own."""
    with reading(path := str(find_file(name, ENSEMBLE_FILE, hub))) as saved:
        check_version(path, saved, ENSEMBLE_VERSION)
        return list(map(member_folder, range(saved["members"])))


def read_documents(name: PathLike, hub: Hub = LOCAL) -> dict[str, str]:
    paths = {file: find_file(name, file, hub) for file in (FREQUENCIES_FILE, RUN_FILE, CARD)}
    return {file: Path(path).read_text("utf-8", "replace") for file, path in paths.items() if path}


def write_files(folder: PathLike, files: Files) -> None:
    """Write every file before any takes its place."""
    if TRAINED_ON_FILE in files:
        is_checkpoint = re.fullmatch(r"checkpoint-\d+", Path(folder).name)
        place, other = (_IN_CHECKPOINT, TRAINED_ON_FILE) if is_checkpoint else (TRAINED_ON_FILE, _IN_CHECKPOINT)
        files = {**files, place: files[TRAINED_ON_FILE], other: None}
    with ExitStack() as stack:
        for name, content in files.items():
            if content is not None:
                with writing(Path(folder, name)):
                    staged = stack.enter_context(staged_file(Path(folder, name)))
                    staged.write_bytes(content.encode() if isinstance(content, str) else content)
    for name, content in files.items():
        if content is None:
            Path(folder, name).unlink(missing_ok=True)


def _earlier_model(folder: Path) -> list[Path]:
    """Return the files and the members' folders of the model of ours that `folder` holds, if it holds one."""
    names = [name for name in os.listdir(folder) if is_model_file(name)]
    if (folder / Kind.EXPORT.value).exists():
        names += _EXPORT_FILES
    if ENSEMBLE_FILE in names:
        names += read_members(folder)
    return [folder / name for name in (*names, RUN_FILE)] if any("jev_" in name for name in names) else []


def move_in(staging: Path, folder: Path) -> None:
    """Put a staged model in the place of the one in `folder`. Another README stays, and the card goes beside it.

    Nothing loads without the file that describes it, so the old one goes first and the new one comes last.
    """
    folder.mkdir(exist_ok=True)
    if (staging / CARD).exists() and (folder / CARD).exists() and not filecmp.cmp(staging / CARD, folder / CARD, False):
        os.replace(staging / CARD, staging / SPARE_CARD)
    for old in sorted(_earlier_model(folder), key=lambda path: not path.name.endswith(_DESCRIPTIONS)):
        new = staging / old.name
        if old.is_dir() and not old.is_symlink():
            new.mkdir(exist_ok=True)  # so that a member which has no successor is replaced by nothing
        elif old.exists():
            if new.exists():
                shutil.copymode(old, new)
            old.unlink()
    for new in sorted(staging.iterdir(), key=lambda path: path.name.endswith(_DESCRIPTIONS)):
        (move_in if new.is_dir() else os.replace)(new, folder / new.name)
    if not any(folder.iterdir()):
        folder.rmdir()


@dataclass(frozen=True)
class Artifacts:
    """All that a model has beside its weights and its processor. `trained_on` is None where it must not be written."""

    policy: Policy = field(default_factory=Policy)
    questions: QuestionSet = field(default_factory=QuestionSet)
    trained_on: TrainedOn | None = field(default_factory=TrainedOn)
    documents: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, name: PathLike, hub: Hub = LOCAL) -> "Artifacts":
        """Read all but the documents, which describe one run and do not follow a model that is trained further."""
        questions = read_questions(name, hub)
        return cls(_read_policy(name, hub, questions), questions, read_trained_on(name, hub))

    def with_temperatures(self, temperatures: dict[str, float]) -> "Artifacts":
        """Return the same with temperatures that were fitted on raw scores, unless the policy has its own."""
        if self.policy.temperatures or not temperatures:
            return self
        return replace(self, policy=replace(self.policy, temperatures=temperatures, debias=False))

    @property
    def is_untrained(self) -> bool:
        return self.trained_on is not None and self.trained_on.is_whole and not len(self.trained_on)

    def has_learnt(self, question: Question) -> bool:
        """Tell whether the model was trained on a question.

        A trained model whose wordings are unknown counts as having learnt every question.
        """
        if self.questions.wordings is not None:
            return wording_of(question) in self.questions.wordings
        return not self.is_untrained

    def files(self) -> Files:
        has_questions = self.is_untrained or not self.questions.is_empty
        return {
            POLICY_FILE: None if self.policy.is_empty else self.policy.to_json(),
            QUESTIONS_FILE: self.questions.to_json(self.is_untrained) if has_questions else None,
            TRAINED_ON_FILE: None if self.trained_on is None else self.trained_on.to_json(),
            **self.documents,
        }

    def save(self, folder: PathLike) -> None:
        write_files(folder, self.files())
