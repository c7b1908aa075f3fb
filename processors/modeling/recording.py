"""`Recorder` follows what a model's weights go through, so that the files beside them stay true.

It notes the states and the questions that really reach the model in training. The calibration that was loaded with the
weights is saved with them again, but only as long as they have not changed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.errors import warn

from ..artifacts.folder import Artifacts, read_trained_on
from ..artifacts.questions import QuestionSet
from ..artifacts.trained_on import TrainedOn
from ..batching.call_stack import calling_trainer, resumed_checkpoint
from ..policy.policy import Policy

_SEQUENCES = 20_000  # whose questions are looked at
_STREAMED_SEQUENCES = 1000
_WAITING = 64  # batches whose digests stay on the device, since fetching them waits for it


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Recorder(TrainerCallback):
    """It joins the running `Trainer` as a callback, to collect the other ranks' states before each save."""

    def __init__(self, loaded: Artifacts) -> None:
        self.updates = 0  # how often the weights may have changed
        self._policy = loaded.policy
        self._questions = loaded.questions
        self._shared = (
            TrainedOn(is_whole=False) if loaded.trained_on is None else loaded.trained_on
        )  # what every rank knows
        self._fetched: list[np.ndarray] = []
        self._waiting: list[torch.Tensor] = []
        self._has_joined = False
        self._is_published = False

    @property
    def artifacts(self) -> Artifacts:
        """Return what holds for the weights as they are now."""
        trained_on = self.trained_on
        return Artifacts(self._policy, self._questions, None if self._is_published and len(trained_on) else trained_on)

    def note_update(self) -> None:
        self.updates += 1
        if self._policy.temperatures or self._policy.thresholds:
            warn(
                "The weights change, so the model's temperatures and thresholds were dropped. Calibrate it afterwards."
            )
        self._policy = Policy()

    def add_questions(self, encoded: object) -> None:
        """Note the questions of a data set of sequences or packs, if it still has them."""
        if isinstance(encoded, Dataset | IterableDataset) and {"asked", "state_digests"} <= set(encoded.features or ()):
            most = _SEQUENCES if isinstance(encoded, Dataset) else _STREAMED_SEQUENCES
            self._questions = self._questions.extended(
                QuestionSet.of_sequences(encoded, most, self._questions.by_name())
            )

    def add(self, digests: torch.Tensor) -> None:
        """Note a batch's `state_digests`."""
        self._waiting.append(digests.flatten())
        if len(self._waiting) >= _WAITING:
            self._fetch()

    @torch.compiler.disable
    def add_training_batch(self, digests: torch.Tensor | None) -> None:
        self.note_update()
        if not self._has_joined and (trainer := calling_trainer()):
            self._has_joined = True
            if self not in trainer.callback_handler.callbacks:
                trainer.callback_handler.callbacks.append(self)
            self.add_questions(trainer.train_dataset)
            if checkpoint := resumed_checkpoint():
                self._shared |= read_trained_on(checkpoint)
        if digests is not None and not digests.is_meta:
            self.add(digests)
        misses_ranks = not self._has_joined and _is_distributed() and torch.distributed.get_world_size() > 1
        if digests is None or misses_ranks:
            self._shared = TrainedOn(self._shared.digests, is_whole=False)

    def _fetch(self) -> None:
        waiting = self._waiting
        self._waiting = []
        self._fetched += [np.unique(digests.cpu().numpy()) for digests in waiting]

    def _recent(self) -> TrainedOn:
        self._fetch()
        return TrainedOn.of(np.concatenate([np.zeros(0, np.int64), *self._fetched]))

    @property
    def trained_on(self) -> TrainedOn:
        return self._shared | self._recent() if self._waiting or self._fetched else self._shared

    def _share(self) -> None:
        """Collect the states that every rank has seen. Every rank must call this at the same step."""
        of_ranks = [self._recent()]
        if _is_distributed():
            of_ranks *= torch.distributed.get_world_size()
            torch.distributed.all_gather_object(of_ranks, of_ranks[0])
        for recent in of_ranks:
            self._shared |= recent
        self._fetched = []

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._has_joined and (control.should_save or control.should_evaluate):
            self._share()

    on_epoch_end = on_step_end

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._has_joined = False

    def on_train_end(self, *_: object, **__: object) -> None:
        if self._has_joined:
            self._share()
        self._has_joined = False

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """Leave the record out of whatever is saved meanwhile."""
        self._is_published = True
        try:
            yield
        finally:
            self._is_published = False
