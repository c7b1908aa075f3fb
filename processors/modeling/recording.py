"""Records which states and questions a model trains on, from the data that really reaches it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from jev_dataset.io.outputs import PathLike

from ..batching.call_stack import calling_trainer, resumed_checkpoint
from ..decisions.trained_on import TrainedOn
from ..encoding.questions import QuestionSet
from ..options import Hub

_SEQUENCES = 20_000  # whose questions are looked at
_STREAMED_SEQUENCES = 1000
_WAITING = 64  # batches whose digests stay on the device, since fetching them waits for it


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Recorder(TrainerCallback):
    """It joins the running `Trainer` as a callback, to collect the other ranks' states before each save."""

    def __init__(self, earlier: TrainedOn, questions: QuestionSet | None = None) -> None:
        self.questions = questions or QuestionSet()
        self._shared = earlier  # what every rank knows
        self._fetched: list[np.ndarray] = []
        self._waiting: list[torch.Tensor] = []
        self._has_joined = False
        self._is_published = False

    @classmethod
    def read(cls, name: PathLike, hub: Hub) -> "Recorder":
        return cls(TrainedOn.read(name, hub), QuestionSet.read(name, hub))

    def add_questions(self, encoded: object) -> None:
        """Note the questions of a data set of sequences or packs, if it still has them."""
        if isinstance(encoded, Dataset | IterableDataset) and {"asked", "state_digests"} <= set(encoded.features or ()):
            most = _SEQUENCES if isinstance(encoded, Dataset) else _STREAMED_SEQUENCES
            self.questions = self.questions.extended(QuestionSet.of_sequences(encoded, most, self.questions.by_name()))

    def add(self, digests: torch.Tensor) -> None:
        """Note a batch's `state_digests`."""
        self._waiting.append(digests.flatten())
        if len(self._waiting) >= _WAITING:
            self._fetch()

    @torch.compiler.disable
    def add_training_batch(self, digests: torch.Tensor | None) -> None:
        if not self._has_joined and (trainer := calling_trainer()):
            self._has_joined = True
            if self not in trainer.callback_handler.callbacks:
                trainer.callback_handler.callbacks.append(self)
            self.add_questions(trainer.train_dataset)
            if checkpoint := resumed_checkpoint():
                self._shared |= TrainedOn.read(checkpoint)
        if digests is not None and not digests.is_meta:
            self.add(digests)
        misses_ranks = not self._has_joined and _is_distributed() and torch.distributed.get_world_size() > 1
        if digests is None or misses_ranks:
            self._shared = TrainedOn(self._shared.digests, is_whole=False)

    def _fetch(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._fetched += [np.unique(digests.cpu().numpy()) for digests in waiting]

    def _recent(self) -> TrainedOn:
        self._fetch()
        return TrainedOn.of(np.concatenate([np.zeros(0, np.int64), *self._fetched]))

    @property
    def trained_on(self) -> TrainedOn:
        return self._shared | self._recent()

    def _share(self) -> None:
        """Every rank must call this at the same step."""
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
        """Whatever is saved meanwhile goes without the record."""
        self._is_published = True
        try:
            yield
        finally:
            self._is_published = False

    def save(self, folder: PathLike) -> None:
        self.questions.save(folder)
        if not self._is_published:
            self.trained_on.save(folder)
