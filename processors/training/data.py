"""From a run's sources to its packs: loaded, encoded, mixed and packed."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset

from jev_dataset import JevError, JevWarning
from jev_dataset.display import note
from jev_dataset.errors import setting, show
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Split
from jev_dataset.tables.convert import Conversion, Labels
from jev_dataset.tables.settings import TableSettings, settings_of

from .. import ragged
from ..artifacts.folder import Artifacts
from ..artifacts.frequencies import Frequencies
from ..artifacts.questions import QuestionCounts, QuestionSet
from ..artifacts.states import MOST_STATES, TrainedOn
from ..backbones import public_name
from ..encoding.columns import Columns
from ..encoding.spans import CHOICE
from ..encoding.stats import TokenStats, records_of
from ..packing import pack, pack_table, shown_lengths
from ..processor import JevProcessor
from .balancing import Counts, append_weights, class_weights, with_class_weights
from .recipe import Recipe
from .sources import SAMPLE, STREAM_SAMPLE, LoadedSource
from .streams import SHUFFLE_BUFFER, StreamSource, TrainingStream

_MOST_SEQUENCES = 1_000_000  # of an encoded source, whose questions are looked at

Budget = Callable[[pa.Table, np.ndarray], int]  # from a sample of sequences, and their lengths
_NEXT_STEP = "Have `label` add a teacher, or fill in some labels"


def _append_teacher_mix(table: pa.Table, alpha: float) -> pa.Table:
    counts = ragged.lengths_of(table["question_types"])
    return table.append_column("teacher_mix", ragged.as_lists(np.full(counts.sum(), alpha, np.float32), counts))


def _with_teacher_mix(sequences: Split, alpha: float | None) -> Split:
    """Add the column `teacher_mix`.

    Each question gets its source's α, which packing keeps. NaN leaves it to the collator's setting.
    """
    features = datasets.Features({**sequences.features, "teacher_mix": datasets.List(datasets.Value("float32"))})
    options = {"batched": True, "features": features, "fn_kwargs": {"alpha": np.nan if alpha is None else alpha}}
    return sequences.with_format("arrow").map(_append_teacher_mix, **options).with_format(None)


def _streamed(processor: JevProcessor, counts: Counts | None, alpha: float | None, rows: pa.Table) -> pa.Table:
    """Return some rows of a stream as sequences, with the columns that the run adds."""
    sequences = rows if "input_ids" in rows.column_names else cast(pa.Table, processor(rows))
    if counts is not None:
        sequences = append_weights(sequences, class_weights(sequences, counts), processor.markers)
    return (sequences if alpha is None else _append_teacher_mix(sequences, alpha)).drop_columns("asked")


class RunData:
    def __init__(self, recipe: Recipe, commits: Sequence[str | None] = ()) -> None:
        self.recipe = recipe
        earlier = Artifacts.read(recipe.init_from, recipe.hub) if recipe.init_from else Artifacts()
        self.earlier = earlier.questions
        self.earlier_policy = earlier.policy
        self.earlier_states = len(earlier.trained_on or ())
        pinned = zip(recipe.sources, itertools.chain(commits, itertools.repeat(None)))
        self.sources = [LoadedSource(source, recipe, self.earlier.defaults, commit) for source, commit in pinned]
        self.commits = [source.commit for source in self.sources]
        self._share_options()
        self._listed = [source for source in self.sources if len(source.has_target)]
        self._is_listed = len(self._listed) == len(self.sources)  # a stream's targets are not counted
        self.unlabelled = [source for source in self.sources if not source.has_target.all()]
        self.sources = [
            source for source in self.sources if source.has_target.any() or not len(source.has_target)
        ] or self.sources
        self.budget = recipe.token_budget
        self.sequence_count: int | None = None  # in an epoch; a stream has none
        self.only_choices = False
        self.has_targets = False  # it is known once the sequences are
        self.clustered: Sequence[str] = ()  # the choices that the plan learns from their texts
        self.teacher_mix = recipe.teacher_mix
        self.stream: TrainingStream | None = None

    def hold_out(self, allowed: bool) -> None:
        """Settle whether a single table spares rows for validation and test. Do so before reading any split."""
        for source in self.sources:
            source.holds_out = allowed

    def _share_options(self) -> None:
        """Give the tables the options of them all, as the splits of one table get."""
        tables = [source for source in self.sources if not source.stored and source.reader.table]
        readers = [source.reader for source in tables]
        if len(readers) > 1 and (first := readers[0].table) and all(reader.table == first for reader in readers):
            parts = {
                f"{n} {split}": part.files or [part.rows]
                for n, reader in enumerate(readers)
                for split, part in reader.parts.items()
            }
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", JevWarning)  # each table repeats its own
                settled = Conversion(parts, first, "optional", "add" if self.recipe.init_from else "raise").settled
            for source in tables:
                labels: Labels = "needed" if source is tables[0] and not self.recipe.init_from else "optional"
                purpose = source.reader.purpose._replace(labels=labels, table=settled)
                source.reader = source.source.reader(self.recipe.reading, purpose)

    def records(self, split: str) -> Dataset | None:
        parts = [records for source in self.sources if (records := source.records(split)) is not None]
        return datasets.concatenate_datasets(parts) if parts else None

    @property
    def table(self) -> TableSettings | None:
        """Return how the first source was read, if it is a table."""
        first = self.sources[0]
        return None if first.stored else first.reader.settled

    @cached_property
    def new_questions(self) -> QuestionSet:
        """Return the questions of this run's data.

        An encoded folder of format 1 has only those of its validation split.
        """
        known = self.earlier.by_name()
        if all(source.stored for source in self.sources):
            counts = QuestionCounts()
            for encoded in filter(
                None, (source.stored and source.stored.sequences("train") for source in self.sources)
            ):
                counts.add_sequences(encoded, _MOST_SEQUENCES)
            if (questions := counts.question_set(known)).wordings:
                return questions
        parts = (source.records("validation") if source.stored else source.splits["train"] for source in self.sources)
        questions = QuestionSet.of([part for part in parts if part is not None], self.table, None, known)
        if not self.table and (origin := self.sources[0].origin()) and (table := questions.defaults.as_table()):
            table = settings_of({**origin, "questions": table.questions})
            return replace(questions, defaults=replace(questions.defaults, table=table))
        return questions

    def question_set(self) -> QuestionSet:
        """Return the questions that the trained model will have."""
        questions = self.new_questions
        if not self.recipe.init_from:
            return questions
        if self.earlier.is_empty:
            return replace(questions, wordings=None)  # what the earlier model has learnt is unknown
        return self.earlier.extended(questions)

    def training_states(self) -> TrainedOn:
        """Return the labelled states of the train split, even if no step reaches them. Of a stream it is a sample."""
        digests = [np.zeros(0, np.int64)]
        for source in self.sources:
            records: Split = source.stored.sequences("train") if source.stored else source.splits["train"]
            for table in records.with_format("arrow").iter(SAMPLE):
                if source.stored:
                    digests.append(ragged.values_of(table["state_digests"]))
                else:
                    columns = Columns(table)
                    digests.append(columns.state_digests[columns.has_target])
        return TrainedOn.of(np.concatenate(digests))

    def some_states(self, characters: int) -> list[str]:
        """Return labelled training states from all over, up to about so many characters. Encoded data keeps none."""
        parts = [source.splits["train"] for source in self.sources if not source.stored]
        states: list[str] = []
        for records in parts:
            size = 0
            start = len(states)
            mixed = records.shuffle(seed=0, keep_in_memory=True)
            for table in mixed.with_format("arrow").iter(SAMPLE // 8):
                for state in table["state"].filter(Columns(table).has_target).to_pylist():
                    if size < characters / len(parts) and len(states) - start < MOST_STATES / len(parts):
                        size += len(state)
                        states.append(state)
                if size >= characters / len(parts) or len(states) - start >= MOST_STATES / len(parts):
                    break
        return states

    def source_names(self, split: str) -> np.ndarray:
        """Return, for each of `records(split)`, the name that it goes by if it has no source of its own."""
        names = [public_name(source.name) if self.recipe.names_sources else "" for source in self.sources]
        names = [f"{name} {n}" if name and names.count(name) > 1 else name for n, name in enumerate(names, 1)]
        return np.repeat(np.array(names, "O"), [len(source.records(split) or ()) for source in self.sources])

    def frequencies(self) -> Frequencies:
        total = Frequencies()
        for source in self.sources:
            total.update(source.frequencies())
        return total

    @property
    def unlabelled_count(self) -> int:
        return sum(int((~source.has_target).sum()) for source in self.unlabelled)

    def unlabelled_sequences(self, processor: JevProcessor, most: int) -> pa.Table:
        """Return a sample of the training records that have no label, encoded."""
        parts = [source.unlabelled(most // len(self.unlabelled)) for source in self.unlabelled]
        return self._encoded(processor, parts)

    def _encoded(self, processor: JevProcessor, parts: list[Dataset]) -> pa.Table:
        encoded = self.balanced(processor.encode_dataset(datasets.concatenate_datasets(parts)))
        if any(source.source.teacher_mix is not None for source in self.sources):
            encoded = _with_teacher_mix(encoded, None)
        return encoded.with_format("arrow")[:]

    def target_counts(self) -> list[tuple[Question, int]]:
        """Return each of a new model's fixed questions with its number of labels and teachers, if that is known."""
        if self.recipe.init_from or not self._is_listed:
            return []
        counts = sum((source.targets.by_name for source in self._listed), Counter[str]())
        return [(question, counts[name]) for name, question in self.new_questions.by_name().items()]

    @property
    def record_count(self) -> int:
        """Return the number of training records, with or without a target, before any is held out."""
        return sum(len(source.has_target) for source in self._listed)

    def mixed_sequences(self, processor: JevProcessor, most: int) -> pa.Table:
        """Return a sample of the training records, with or without a target, encoded."""
        parts = [source.mixed_sample(most // len(self._listed)) for source in self._listed]
        return self._encoded(processor, parts)

    def _check_targets(self, loaded: LoadedSource, sequences: Split) -> None:
        def has(column: str) -> bool:
            tables = sequences.with_format("arrow").iter(SAMPLE)
            return any(ragged.values_of(table[column]).any() for table in tables)

        has_gold = has("gold")
        has_teacher = has("teacher")
        self.has_targets |= has_gold or has_teacher
        if not (has_gold or has_teacher or self.clustered):
            detail = f"no question has a label, a soft or a teacher. {_NEXT_STEP}. A sentence encoder needs none"
            raise JevError("nothing to train on", f"{detail} for a choice whose options are fixed", loaded.name)
        if has_teacher and loaded.source.teacher_mix is None and self.teacher_mix is None:
            self.teacher_mix = 1.0
            self._note(f"Where a question in {loaded.name} has no label, the model learns from its teacher.")
        elif has_gold and not has_teacher and not loaded.is_streamed:
            stats = TokenStats.of(sequences)
            if bare := stats.questions - stats.loss_valid_tokens:
                self._note(f"{bare:,} of the {stats.questions:,} training questions in {loaded.name} have no label.")

    def _note(self, text: str) -> None:
        if self.recipe.arguments.process_index == 0:
            note(text)

    @cached_property
    def _class_counts(self) -> Counts:
        return dict(self.frequencies().counts)

    def balanced(self, sequences: Split) -> Split:
        """Return training sequences with their classes' weights, if the run has any."""
        return (
            with_class_weights(sequences, self._class_counts, self._markers) if self.recipe.class_weight else sequences
        )

    def _taught(self, parts: list[Split]) -> list[Split]:
        parts = list(map(self.balanced, parts))
        if all(source.source.teacher_mix is None for source in self.sources):
            return parts
        return [_with_teacher_mix(part, source.source.teacher_mix) for part, source in zip(parts, self.sources)]

    def _mixed(self, parts: list[Split]) -> Split:
        sources = [source.source for source in self.sources]
        seed = self.recipe.arguments.seed
        parts = self._taught(parts)
        if len(parts) == 1 or self.recipe.streaming or not any(source.weight for source in sources):
            return datasets.concatenate_datasets(parts).shuffle(seed=seed)
        parts = [part.shuffle(seed=seed) for part in parts]
        weights = np.array([source.weight or 1.0 for source in sources])
        shares = (weights / weights.sum()).tolist()
        return datasets.interleave_datasets(parts, shares, seed, stopping_strategy="all_exhausted")

    def training_sequences(self, processor: JevProcessor) -> Dataset:
        """Return the sources, mixed and shuffled. Of streams, it is a sample of each, which is for fitting a head."""
        self._markers = processor.markers
        parts = [source.sequences("train", processor) for source in self.sources]
        if self.recipe.streaming:
            parts = [part.shuffle(seed=0).take(min(len(part), STREAM_SAMPLE // len(parts))) for part in parts]
        for source, part in zip(self.sources, parts):
            self._check_targets(source, part)
        bare = [asked.name for asked, count in self.target_counts() if not count and asked.name not in self.clustered]
        if bare:
            self._note(f"Nothing is learnt for {show(bare)}, for want of a label or a teacher. {_NEXT_STEP}.")
        heads = (next(iter(part.with_format("arrow").iter(SAMPLE))) for part in parts)
        self.only_choices = all((ragged.values_of(head["question_types"]) == CHOICE).all() for head in heads)
        mixed = self._mixed(parts)
        self.sequence_count = None if self.recipe.streaming else len(mixed)
        return mixed

    def for_training(self, processor: JevProcessor, sequences: Dataset, default: Budget) -> Split:
        """Return what `Trainer` reads. The run has read the sequences' questions already, so those are left out."""
        recipe = self.recipe
        if recipe.packing and self.budget is None:
            sample = next(iter(sequences.with_format("arrow").iter(SAMPLE)))
            self.budget = default(sample, shown_lengths(sample, processor, recipe.max_options))
        budget = self.budget if recipe.packing else None
        if not recipe.streaming:
            sequences = sequences.remove_columns("asked")
            return pack(sequences, processor, budget, recipe.max_options) if budget else sequences
        arguments = recipe.arguments
        readers = arguments.world_size * max(1, arguments.dataloader_num_workers)
        mixes = any(source.source.teacher_mix is not None for source in self.sources)
        counts = self._class_counts if recipe.class_weight else None
        sources = []
        for loaded in self.sources:
            alpha = np.nan if loaded.source.teacher_mix is None else loaded.source.teacher_mix
            encode = partial(_streamed, processor, counts, alpha if mixes else None)
            sources.append(StreamSource(loaded.blocks(processor, readers), encode, loaded.source.weight or 1.0))
        packer = (
            partial(pack_table, processor=processor, budget=budget, max_options=recipe.max_options) if budget else None
        )
        self.stream = TrainingStream(sources, packer, arguments, recipe.shuffle_buffer or SHUFFLE_BUFFER)
        return self.stream.dataset(sequences.remove_columns("asked").with_format("arrow")[:1])

    def check_held_out(self, processor: JevProcessor) -> None:
        """Encode what the closing evaluation will read, so that a fault in it shows before training and not after."""
        for split in dict.fromkeys(["validation", self.recipe.eval_split or "test"]):
            parts = [source.sequences(split, processor) for source in self.sources]
            if split == self.recipe.eval_split and all(part is None for part in parts):
                raise JevError("no such split", setting("eval_split", split))

    def for_validation(self, processor: JevProcessor) -> Dataset:
        parts = [part for source in self.sources if (part := source.sequences("validation", processor)) is not None]
        if not parts:
            raise JevError("no validation split", "evaluating during training needs one; `split` makes it")
        joined = datasets.concatenate_datasets(parts)
        if (records := self.records("validation")) is not None:
            sources = np.array(records.with_format("arrow")["source"][:].to_pylist(), "O")
            sources = np.where(sources.astype(bool), sources, self.source_names("validation"))
            joined = joined.add_column("source", sources[records_of(joined.with_format("arrow")[:])].tolist())
        if self.recipe.arguments.load_best_model_at_end and not TokenStats.of(joined).loss_valid_tokens:
            raise JevError("no labelled questions", "the validation split needs labels to choose the best checkpoint")
        return pack(joined, processor, self.budget) if self.recipe.packing and self.budget else joined
