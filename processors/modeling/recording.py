"""Follows a model through its training, so that the files beside it stay true and `Trainer` gets nothing wrong.

`Recorder` notes the states and the questions that really reach the model in training. The calibration that was
loaded with the weights is saved with them again, but only as long as they have not changed.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path

import msgspec
import numpy as np
import torch
from accelerate.state import AcceleratorState, DistributedType, is_initialized
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer_utils import default_compute_objective

from jev_dataset.errors import setting, warn
from jev_dataset.records.record import Split

from ..artifacts.folder import Artifacts, read_questions, read_trained_on
from ..artifacts.policy import Policy
from ..artifacts.questions import QuestionCounts
from ..artifacts.states import TrainedOn

LOWER_IS_BETTER = ("nll", "brier", "ece", "mae", "rps")
HIGHER_IS_BETTER = ("accuracy", "macro_f1", "f1")
_SEQUENCES = 20_000  # of a data set, whose questions are looked at
_WAITING = 64  # batches that stay on the device, since fetching them waits for it


def refuse_untested_engine(uses_deepspeed: bool, fsdp_version: int | None) -> None:
    """Refuse the engines under which ranks whose batches take different numbers of passes would wait for ever."""
    if uses_deepspeed or fsdp_version == 1:
        engine = "DeepSpeed" if uses_deepspeed else "FSDP1"
        raise ValueError(f"{engine} is not supported, since it may hang; use DDP, or FSDP2 with fsdp_config version 2")


def check_engine() -> None:
    """Check the engine that accelerate runs in this process, if it runs one."""
    if is_initialized():
        state = AcceleratorState()
        fsdp_version = state.fsdp_plugin.fsdp_version if state.distributed_type == DistributedType.FSDP else None
        refuse_untested_engine(state.distributed_type == DistributedType.DEEPSPEED, fsdp_version)


def data_parallel_refused(gpus: int, program: str) -> ValueError:
    """Return the error for `DataParallel`, whose replicas would run the first GPU's kernels."""
    launch = f"torchrun --nproc-per-node {gpus} {program}"
    return ValueError(f"several GPUs need a process each: run `{launch}`, or use one with CUDA_VISIBLE_DEVICES=0")


def best_metric(arguments: TrainingArguments) -> str:
    """Return the metric that chooses the best checkpoint, without the name of its data set; or empty."""
    given = arguments.metric_for_best_model or ""
    return "macro_f1" if f"_{given}".endswith("_macro_f1") else given.rpartition("_")[2]


def set_metric_direction(arguments: TrainingArguments, quietly: bool = False) -> None:
    """Make `Trainer` keep the best checkpoint, and not the worst.

    `TrainingArguments` takes any metric whose name does not end in "loss" for one to maximise.
    """
    if best_metric(arguments) in LOWER_IS_BETTER and arguments.greater_is_better:
        arguments.greater_is_better = False
        if not quietly:
            warn(f"A lower {best_metric(arguments)} is better, so {setting('greater_is_better')} was set to false.")


def correct_calling_trainer() -> TrainingArguments | None:
    """Put right how the `Trainer` that called `compute_metrics` ranks its metrics, and return its arguments.

    A search for hyperparameters gets the NLL to lower or the accuracy to raise, since its default adds up all metrics.
    `Trainer` shows that objective to no callback, so this is the one place that looks at the call stack.
    """
    trainer = None
    direction = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainer):
            trainer = frame.f_locals["self"]
            direction = frame.f_locals.get("direction", direction)
    if trainer is None:
        return None
    set_metric_direction(trainer.args)
    if getattr(trainer, "compute_objective", None) is default_compute_objective:
        trainer.compute_objective = itemgetter("eval_accuracy" if direction == "maximize" else "eval_nll")
    return trainer.args


def _ranks() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_distributed else 1


def _resumed_checkpoint(args: TrainingArguments, state: TrainerState) -> Path | None:
    """Return the checkpoint that a run has resumed from, if it lies where the arguments say."""
    for folder in (Path(str(args.resume_from_checkpoint)), Path(args.output_dir, f"checkpoint-{state.global_step}")):
        if (path := folder / "trainer_state.json").exists():
            saved = json.loads(path.read_bytes())
            if (saved["global_step"], saved["total_flos"]) == (state.global_step, state.total_flos):
                return folder
    return None


class Recorder:
    """The batches tell it of this rank. `JevCollator`, as a callback, tells it of the other ranks and of a resume."""

    def __init__(self, loaded: Artifacts) -> None:
        self.updates = 0  # how often the weights may have changed
        self.is_followed = False  # whether a `Trainer` is running that has the collator among its callbacks
        self._policy = loaded.policy
        self._questions = loaded.questions
        self._shared = TrainedOn(is_whole=False) if loaded.trained_on is None else loaded.trained_on
        self._counts = QuestionCounts()
        self._recent: list[np.ndarray] = []  # the digests that the other ranks have yet to hear of
        self._waiting: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._has_trained = False
        self._has_unknown_past = False
        self._is_published = False

    @property
    def trained_on(self) -> TrainedOn:
        self._fetch()
        known = self._shared | TrainedOn.of(np.concatenate(self._recent)) if self._recent else self._shared
        misses_ranks = self.is_followed and _ranks() > 1 and len(known) > len(self._shared)  # since `share`
        return TrainedOn(
            known.digests, known.is_whole and not misses_ranks and not (self._has_unknown_past and self._has_trained)
        )

    @property
    def artifacts(self) -> Artifacts:
        """Return what holds for the weights as they are now."""
        trained_on = self.trained_on
        questions = self._counts.extending(self._questions)
        return Artifacts(self._policy, questions, None if self._is_published and len(trained_on) else trained_on)

    def note_update(self) -> None:
        self.updates += 1
        if self._policy.temperatures or self._policy.thresholds:
            warn(
                "The weights change, so the model's temperatures and thresholds were dropped. Calibrate it afterwards."
            )
        self._policy = Policy()

    def note_other_weights(self) -> None:
        """Note that weights were loaded. Before training they may be a checkpoint's, and after it they are its best."""
        self._has_unknown_past |= not self._has_trained

    def add_questions(self, encoded: Split) -> None:
        """Note the questions of a data set of sequences or packs, if it still has them."""
        if {"asked", "state_digests"} <= set(encoded.features or ()):
            self._counts.add_sequences(encoded, _SEQUENCES)

    def add(self, digests: torch.Tensor, asked: torch.Tensor | None = None) -> None:
        """Note a batch's `state_digests` and `asked`."""
        self._waiting.append((digests.flatten(), asked))
        if len(self._waiting) >= _WAITING:
            self._fetch()

    @torch.compiler.disable
    def add_training_batch(self, digests: torch.Tensor | None, asked: torch.Tensor | None) -> None:
        self.note_update()
        self._has_trained = True
        if digests is not None and not digests.is_meta:
            self.add(digests, asked)
        if digests is None or (_ranks() > 1 and not self.is_followed):
            self._shared = TrainedOn(self._shared.digests, is_whole=False)

    def _fetch(self) -> None:
        waiting = self._waiting
        self._waiting = []
        for digests, asked in waiting:
            self._recent.append(np.unique(digests.cpu().numpy()))
            for row in () if asked is None else asked.cpu().numpy():
                self._counts.add(*msgspec.msgpack.decode(row.tobytes().rstrip(b"\0"))[:2])

    def begin(self, args: TrainingArguments, state: TrainerState) -> None:
        self.is_followed = True
        if state.global_step and (checkpoint := _resumed_checkpoint(args, state)):
            self._shared |= read_trained_on(checkpoint)
            self._questions = self._questions if self._questions.wordings else read_questions(checkpoint)
            self._has_unknown_past = False

    def share(self) -> None:
        """Collect the states that every rank has seen. Every rank must call this at the same step."""
        self._fetch()
        of_ranks = [TrainedOn.of(np.concatenate([np.zeros(0, np.int64), *self._recent]))] * _ranks()
        if len(of_ranks) > 1:
            torch.distributed.all_gather_object(of_ranks, of_ranks[0])
        for recent in of_ranks:
            self._shared |= recent
        self._recent = []

    def end(self) -> None:
        self.share()
        self.is_followed = False

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """Leave the record out of whatever is saved meanwhile."""
        self._is_published = True
        try:
            yield
        finally:
            self._is_published = False
