"""The interface of a training plan, with defaults that suit a new head. docs/methods.md lists the defaults."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedConfig, TrainerCallback

from jev_dataset.display import note
from jev_dataset.errors import JevError, setting, show, warn
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Split
from jev_dataset.tables.cells import look_of

from ..encoding.columns import Rename
from ..encoding.identity import wording_of
from ..model import PackedDecisionModel
from ..packing import fitting_budget
from ..predictor import Predictor
from ..preparing import TINY
from ..processor import JevProcessor
from .closing import Assessment, Closing, Fitted, has_diverged
from .data import RunData
from .recipe import Recipe

_SETS_THE_PACE = {"learning_rate", "num_train_epochs", "max_steps"}
ENOUGH_STEPS = 1000
_RECORDS_A_STEP = 8
_MOST_EPOCHS = 5
FineTune = Callable[[Sequence[TrainerCallback]], None]  # runs `Trainer` with these callbacks, and stages its model


def _present_names(question: Question, renames: Sequence[Rename]) -> dict[str, str]:
    """Return what each of a choice's former options is called now, by the look of its former name."""
    names: dict[str, str] = {}
    for rename in renames:
        if rename["question"] in (question.name, None) and rename["instructions"] == question.instructions:
            step = {old: new for old, _, new, _ in rename["options"]}
            names = {look_of(old): new for old, new in step.items()} | {
                old: step.get(new, new) for old, new in names.items()
            }
    return {old: new for old, new in names.items() if new in question.options}


def _refuse_former_names(known: Question, labels: Collection[str], renames: Sequence[Rename]) -> None:
    present = _present_names(known, renames)
    for label in sorted(set(labels) - set(known.options)):
        if new := present.get(look_of(label)):
            detail = f"the model now calls {show(label)} {show(new)}, so use that name in the data"
            raise JevError("label from before a rename", detail, question=known.name)


def _rewording(known: Question, asked: Question) -> str | None:
    """Say what differs between two forms of a question, apart from the options that only one of them has."""
    if wording_of(known) != wording_of(asked):
        return f"the model learnt it as the {known.type} {known.instructions or 'with no instructions'}"
    described = dict(zip(known.options, known.descriptions))
    for option, description in zip(asked.options, asked.descriptions):
        if described.get(option, description) != description:
            return f"the model learnt {show(option)} with {described[option] or 'no description'}"
    if known.type == "score" and known.options != asked.options:
        return f"the model learnt it with {len(known.options)} levels"
    return None


def check_continuation(recipe: Recipe, data: RunData, renames: Sequence[Rename], rehearses: bool = False) -> None:
    """Raise a `JevError` if this run's data would damage the model that it starts from.

    A head that `rehearses` learns its own earlier answers again, beside the new rows.
    """
    known = data.earlier.by_name()
    if not known:
        return
    labels = data.frequencies().labels_by_name()
    earlier_data = f"add the earlier data with {setting('source')}"
    for name, question in known.items():
        _refuse_former_names(question, labels[name], renames)
        is_one_sided = question.type == "choice" and labels[name] and labels[name].isdisjoint(question.options)
        if is_one_sided and not rehearses and not _SETS_THE_PACE & recipe.given:
            detail = f"fine-tuning on {show(sorted(labels[name]))} alone would give that to everything; {earlier_data}"
            raise JevError("only new options", detail, question=name)
    for name, question in data.new_questions.by_name().items():
        if not labels[name]:
            continue
        teaches_all = labels[name] >= set(question.options) and not rehearses
        if name in known:
            if (change := _rewording(known[name], question)) and not teaches_all:
                advice = "Restore that, or train afresh on all the data"
                raise JevError("reworded question", f"{change}, and would lose it. {advice}", question=name)
            continue
        for other in known.values():
            shares_options = not set(other.options).isdisjoint(question.options)
            if wording_of(other) == wording_of(question) and shares_options and not teaches_all:
                detail = f"the model asks this as {show(other.name)}, so use that name"
                raise JevError("question under another name", detail, question=name)
        if len(labels[name]) == 1 and not (rehearses and name in data.earlier.new_tags([name])):
            detail = f"every label is {show(min(labels[name]))}; add rows with another answer, or {earlier_data}"
            raise JevError("new question with one answer", detail, question=name)


class Choice(NamedTuple):
    """A layout, or None for the processor's own default, and why it suits the run.

    If it `may_fail`, a backbone that proves unable to take it gets the next choice.
    """

    layout: str | None
    reason: str
    may_fail: bool = False


class Plan:
    """A layout's defaults, and the three steps of its run: `prepare`, `train` and `finish`.

    Attributes:
        arguments: A copy of the recipe's, whose gaps the run fills.
        fitted: What `prepare` has learnt that the end of the run can use.
        shows_untrained: Whether the backbone can answer as it is, so that the closing table scores it too.
    """

    shuffles_options = True
    shows_untrained = False
    fitted = Fitted()

    def __init__(self, recipe: Recipe, data: RunData, processor: JevProcessor) -> None:
        self.recipe = recipe
        self.data = data
        self.processor = processor
        self.arguments = copy.copy(recipe.arguments)
        self.drop_tokens = recipe.drop_tokens
        self.sequences: Split = data.training_sequences(processor)
        self.sequence_count = data.sequence_count

    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        """Return a choice if this method suits the backbone and the data. There is a sample for each source."""
        return None

    def say(self, what: str, name: str | None = None) -> None:
        """Print a choice that was made for the user. `name` is the setting that would choose otherwise."""
        if self.arguments.process_index == 0:
            note(f"{what} ({setting(name)})." if name else f"{what}.")

    @property
    def fitting_device(self) -> torch.device:
        """Return where the model may be before `Trainer` has it. One that FSDP will shard may not fit one GPU."""
        return torch.device("cpu") if self.arguments.fsdp else self.arguments.device

    def prepare(self, model: PackedDecisionModel) -> None:
        """Check the data, and do whatever comes before an adapter is added, such as fitting the head."""
        if self.data.unlabelled_count:
            self.say(f"{self.data.unlabelled_count:,} training rows have no label, and are left out")
        check_continuation(self.recipe, self.data, self.processor.renames)

    def train(self, model: PackedDecisionModel, fine_tune: FineTune) -> None:
        """Leave the trained model in the run's staging folder."""
        self.warn_of_forgetting()
        fine_tune([])

    def finish(self, closing: Closing) -> tuple[Predictor, Assessment]:
        """Put the staged model in place, and score it. The one in memory has gone by now."""
        if has_diverged(closing.staged):
            raise ValueError(f"training diverged, so no model was saved; try a lower {setting('learning_rate')}")
        closing.place(closing.staged)
        closing.score_backbone(self.shows_untrained)
        return closing.score(closing.folder, self.fitted)

    def save(self, model: PackedDecisionModel, name: str) -> None:
        """Save the model as it is, into a folder within the run's."""
        if self.arguments.should_save:
            model.save_pretrained(Path(self.arguments.output_dir, name))
            self.processor.save_pretrained(Path(self.arguments.output_dir, name))

    def warn_of_forgetting(self) -> None:
        """Warn if fine-tuning on this data may make a trained model forget."""
        labels = self.data.frequencies().labels_by_name() if self.recipe.init_from else {}
        known = self.data.earlier.by_name()
        options = [(name, option) for name, question in known.items() for option in question.options]
        unseen = [option for name, option in options if option not in labels[name]]
        if 2 * len(unseen) > len(options) and self.arguments.process_index == 0:
            warn(
                f"The data has no example of {len(unseen):,} of the model's {len(options):,} options, and fine-tuning "
                f"may make it forget them. Add the earlier data with {setting('source')}."
            )

    def budget(self, sample: pa.Table, lengths: np.ndarray, ceiling: int) -> int:
        """Return the tokens of a pack, up to the device's `ceiling`: 8 records, or more if 2,000 steps are left."""
        count = self.sequence_count
        wanted = ceiling if count is None else lengths.mean() * max(_RECORDS_A_STEP, count / (2 * ENOUGH_STEPS))
        return fitting_budget(lengths.tolist(), int(max(64, min(wanted, ceiling))))

    def epochs(self, steps_an_epoch: float) -> int:
        most = _MOST_EPOCHS * (4 if self.recipe.backbone == TINY else 1)
        return max(1, min(most, round(ENOUGH_STEPS / math.ceil(steps_an_epoch))))

    def learning_rate(self, config: PreTrainedConfig) -> float:
        """Return the learning rate for all of a pretrained backbone's weights.

        Larger ones take smaller steps than MiniLM, which is 384 wide.
        """
        return min(1e-4, 1e-4 * 384 / config.hidden_size)

    def head_learning_rate(self) -> float:
        return 10 * min(self.arguments.learning_rate, 1e-4)
