"""The interface of a scorer."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import pyarrow as pa

from jev_dataset.display import progress
from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike
from jev_dataset.records.questions import parse_question
from jev_dataset.records.record import Record, in_parts, to_table
from jev_dataset.records.values import Json

from .. import methods, ragged
from ..artifacts.folder import Artifacts, Files
from ..artifacts.policy import Evidence, Offsets, Policy
from ..backbones import Kind, kind_of
from ..encoding.columns import Columns, State
from ..encoding.identity import question_key
from ..encoding.layout import BiasShares
from ..encoding.stats import TokenStats, records_of
from ..options import ModelArguments

if TYPE_CHECKING:
    from ..encoding.assembly import Assembly
    from ..model import PackedDecisionModel
    from ..processor import JevProcessor

_STATES = 512


class Logits(NamedTuple):
    """One table's raw logits, one an option. `answered` is False for a question that the processor skipped.

    `untrained` marks the options that the readout has no weights for, if it keeps weights by option. `vectors` has a
    unit vector for each state, `assembly` is how the records were read, and `evidence` is by question.
    """

    columns: Columns
    values: np.ndarray
    answered: np.ndarray
    tokens: np.ndarray
    stats: TokenStats
    states: list[State]
    untrained: np.ndarray | None = None
    vectors: np.ndarray | None = None
    assembly: "Assembly | None" = None
    evidence: list[list[Evidence]] | None = None

    @property
    def scored(self) -> np.ndarray:
        """Tell which options are those of answered questions."""
        return np.repeat(self.answered, self.columns.option_counts)

    def with_offsets(self, offsets: Offsets) -> "Logits":
        """Return the logits with each option's offset added, if it has one."""
        if not offsets:
            return self
        _, questions = self.columns.distinct_questions
        tables = (offsets.get(question_key(question), {}) for question in questions)
        added = [table.get(option, 0.0) for question, table in zip(questions, tables) for option in question.options]
        return self._replace(values=self.values + np.array(added)[self.columns.option_places])

    def as_asked(self) -> "Logits":
        """Return the logits of renamed and merged options as the records name them."""
        if not self.columns.asked:
            return self
        values = self.values
        for merge in self.columns.merges:
            values = merge(values)
        return self._replace(columns=self.columns.asked, values=values, untrained=None)


def unscored(assembly: "Assembly", sequences: pa.Table) -> Logits:
    """Return all that is known of a table before the model runs. The logits are 0."""
    columns = assembly.columns
    stats = sequences.flatten()
    numbers = sequences["question_ids"]
    record_of = records_of(sequences)
    first_questions = ragged.offsets_of(columns.question_counts)[record_of]
    answered = np.zeros(len(columns.kinds), bool)
    answered[np.repeat(first_questions, ragged.lengths_of(numbers)) + ragged.values_of(numbers)] = True
    tokens = np.bincount(record_of, stats["stats.num_tokens"].to_numpy()).astype(np.int64)
    values = np.zeros(columns.option_counts.sum())
    described = TokenStats.of(sequences), assembly.described_states()
    return Logits(columns, values, answered, tokens, *described, assembly=assembly)


class HasNoModel(AttributeError, ValueError):
    """It is raised for a job that needs the torch model of an export."""


class Scorer(ABC):
    """A scorer is a model that is ready to run.

    Attributes:
        model, processor: The torch model and its processor. An export has neither.
        place: The folder or the Hub id that the model came from.
        poor_advice: What to try if the model's answers are poor.
        bias_shares: How much of a new question's scores on neutral states is worth subtracting.
    """

    model: "PackedDecisionModel"
    processor: "JevProcessor"
    budget: int | None
    place: str
    poor_advice: str
    can_explain = False
    bias_shares: BiasShares | None = None

    @property
    @abstractmethod
    def artifacts(self) -> Artifacts:
        """Return what came with the weights, and still holds for them."""

    @property
    def updates(self) -> int:
        """Return a count that grows whenever the weights are trained."""
        return 0

    @abstractmethod
    def fingerprint(self) -> Json:
        """Return a value that changes whenever the logits may."""

    @abstractmethod
    def with_budget(self, budget: int) -> "Scorer":
        """Return a scorer of the same model that runs so many tokens at a time."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the weights, and whatever turns text into tokens."""

    @abstractmethod
    def policy_files(self, folder: Path, policy: Policy) -> Files:
        """Return the files of the model in `folder` that must repeat a part of this policy for other programs."""

    @abstractmethod
    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        """Return the raw logits of a table of records. `reverse` shows choices' and nouls' options last to first."""

    def with_debias(self, debias: bool) -> "Scorer":
        """Return a scorer whose parts, if it has any with a policy of their own, take their bias out or leave it in."""
        return self

    def for_new_states(self) -> "Scorer":
        """Return a scorer of the same model that takes any state. Only one that looks logits up has another."""
        return self

    def explaining(self) -> "Scorer":
        """Return a scorer that also finds each answer's evidence."""
        able = methods.layouts_where(lambda method, _: method.explains)
        advice = f"one that is trained with {setting('option_layout', able)} can"
        raise ValueError(f"this model cannot explain its answers, since it reads a state as a whole; {advice}")

    def state_vectors(self, states: Sequence[str]) -> np.ndarray:
        """Return the unit vectors of states that are given as JSON text."""
        asked = [parse_question("", {"type": "noul"})]
        parts = in_parts(
            to_table([Record(state, asked, None) for state in states[at : at + _STATES]])
            for at in range(0, len(states), _STATES)
        )
        vectors = [self.score(table).vectors for table in progress(parts, "Reading", unit="batches")]
        if any(part is None for part in vectors):
            raise ValueError("this model has no vector for a state")
        return np.concatenate(cast(list[np.ndarray], vectors))

    def interruptible(self, check: Callable[[], None]) -> AbstractContextManager[object]:
        """Return a context in which long work calls `check` now and then, so that it can raise to stop the work."""
        return nullcontext()

    def score_one(self, record: Record) -> Logits | None:
        """Return a short cut for one request, if there is one. Its `columns` need only have the same questions."""
        return None


def own_layout(name: str, kind: Kind, model_args: ModelArguments) -> str | None:
    """Return the layout in which an untrained backbone answers where the user names none, if it has one."""
    for layout in methods.layout_names():
        if methods.method_of(layout).layout_class(layout).suits_untrained(name, kind, model_args):
            return layout
    return None


def needs_layout(name: PathLike, model_args: ModelArguments) -> bool:
    """Tell whether `name` is a plain language model, which may be asked in several layouts."""
    kind = kind_of(name, model_args.hub)
    return kind is Kind.LANGUAGE_MODEL and own_layout(os.fspath(name), kind, model_args) is None


def for_members(models: Sequence[object], model_args: ModelArguments) -> list[ModelArguments]:
    """Return how to open each of several models. A layout is for the plain language models among them, if any is."""
    plain = [isinstance(model, str | os.PathLike) and needs_layout(model, model_args) for model in models]
    return [model_args.with_layout(None) if any(plain) and not is_plain else model_args for is_plain in plain]
