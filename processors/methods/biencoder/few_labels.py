"""What helps a bi-encoder that has few labels or none: options as examples, and learning from unlabelled states."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch.nn.functional import pad
from transformers import PreTrainedModel, TrainerCallback

from jev_dataset.errors import show

from ... import ragged
from ...collator import JevCollator
from ...encoding.columns import distinct
from ...encoding.identity import DIGEST_BYTES, asked_digest, unspelled
from ...encoding.spans import CHOICE, find_spans
from ...model import PackedDecisionModel
from ...packing import with_a_digest_a_question
from ...processor import JevProcessor
from ...training.data import RunData
from .frozen import Frozen, fit_of, read_frozen
from .propagation import Clustering, Pool, dense
from .readout import head_of, text_reader

# Fine-tuning starts from a frozen fit that is made less sure, or there would be little loss left to learn from.
SOFTENING = 0.5
FEW_SEQUENCES = 4000
DROP_TOKENS = 0.2  # it would harm nouls, whose answer often hangs on one word

MOST_STATES = 10_000
FEWEST_STATES = 100
_FEWEST_LABELS = 10
_FEW_AN_OPTION = 5  # labels; with more, a head that is fitted on them does better
_FEWEST_CLUSTERED = 50
_FEWEST_AN_OPTION = 5
_LEAST_AGREEMENT = 0.35
_SCALE = 17.0  # from a cosine to a logit
_SURE = 0.8


def _as_state(option: Sequence[int], processor: JevProcessor) -> Sequence[int]:
    """Return an option's ids, with the prompt of a state in place of its own."""
    prompt = processor.prompt
    if (prefix := getattr(prompt, "option_prefix", "")) == prompt.state_prefix:
        return option
    text = processor.tokenizer.decode(option[processor.plain([prefix.rstrip()])[1][0] :])
    return processor.plain([prompt.state(text.strip())])[0].tolist()


def with_options_as_states(sequences: datasets.Dataset, processor: JevProcessor) -> datasets.Dataset:
    """Add one more example of each option that repeats: its own text. None is added if they would outweigh the data."""
    markers = processor.markers
    asked = Counter[tuple[int, ...]]()
    for ids in sequences.with_format("arrow")["input_ids"][:].to_numpy(zero_copy_only=False):
        spans = find_spans(ids, markers, False)
        asked.update(tuple(ids[start : end + 1].tolist()) for start, end in zip(spans.questions, spans.decides))
    questions = [question for question, count in asked.items() if count > 1]
    if not 0 < 2 * sum(question.count(markers.option) for question in questions) <= len(sequences):
        return sequences
    template = sequences[0]
    rows = []
    for question in questions:
        spans = find_spans(np.array([markers.state, *question]), markers, False)
        for gold, start, end in zip(np.eye(len(spans.options)), spans.options, spans.option_ends):
            state = _as_state(question[start : end - 1], processor)[: processor.settings.max_state]
            row = {
                "input_ids": [markers.state, *state, *question],
                "gold": gold.tolist(),
                "teacher": (gold * 0).tolist(),
            }
            rows.append({**template, **row, "question_types": template["question_types"][:1], "question_ids": [0]})
            rows[-1]["state_digests"] = [0]  # no record has this state
            rows[-1]["asked"] = [None]
            rows[-1]["weights"] = [1.0]
            if "class_weights" in template:
                rows[-1]["class_weights"] = [1.0] * len(gold)
            if "teacher_mix" in template:
                rows[-1]["teacher_mix"] = [1.0]
    return datasets.concatenate_datasets([sequences, datasets.Dataset.from_list(rows, sequences.features)])


class Sharpening(TrainerCallback):
    """Few steps do not win back the confidence that was taken from the frozen fit, so it is given back at the end."""

    @torch.no_grad()
    def on_train_end(self, *_: object, model: PreTrainedModel = None, **__: object) -> None:
        for name, parameter in model.named_parameters():
            if name.endswith("table") and "backbone." not in name:
                parameter /= SOFTENING


def _with_gold(sequences: pa.Table, gold: np.ndarray) -> Dataset:
    column = ragged.as_lists(gold.astype(np.float32), ragged.lengths_of(sequences["gold"]))
    return Dataset(sequences.set_column(sequences.column_names.index("gold"), "gold", column), fingerprint="pool")


def _labelled_by(sequences: pa.Table, gold: np.ndarray) -> Dataset:
    """Return the sequences with this gold in place of their own, without those that then have none."""
    kept = ragged.sums(gold, ragged.lengths_of(sequences["gold"])) > 0
    return Dataset(_with_gold(sequences, gold).data.table.filter(kept))


class Unlabelled:
    """Gives `frozen` a pool for each choice that the unlabelled `sequences` help with."""

    def __init__(self, model: PackedDecisionModel, collator: JevCollator, frozen: Frozen, sequences: pa.Table) -> None:
        self._sequences = sequences
        self._fit = fit_of(head_of(model), frozen)
        self._numbers = list[np.ndarray]()
        self._counts = find_spans(ragged.values_of(sequences["input_ids"]), collator.processor.markers, False)[-1]
        is_choice = ragged.values_of(sequences["question_types"]) == CHOICE
        read_pool = read_frozen(text_reader(model), collator, _with_gold(sequences, np.repeat(is_choice, self._counts)))
        self._pools = frozen.pools
        if read_pool is None:
            return
        labelled = frozen.problem
        pairs = np.searchsorted(frozen.keys, read_pool.keys).clip(max=len(frozen.keys) - 1)
        unlabelled = replace(
            read_pool.problem, pairs=np.where(frozen.keys[pairs] == read_pool.keys, pairs, -1)[read_pool.problem.pairs]
        )
        for group in np.unique(labelled.groups[frozen.kinds == CHOICE]):
            of_question = labelled.select(labelled.groups == group)
            asks = ragged.sums(~np.isin(unlabelled.pairs, of_question.pairs), unlabelled.counts) == 0
            if asks.sum() >= FEWEST_STATES and len(of_question.counts) >= _FEWEST_LABELS:
                other = unlabelled.select(asks)
                if (pool := Pool(of_question, replace(other, groups=other.groups * 0 + group))).helps(self._fit):
                    self._pools.append(pool)
                    self._numbers.append(read_pool.numbers[asks])

    def sequences(self) -> Dataset:
        """Return the sequences that got a pseudo-label."""
        gold = np.zeros(self._counts.sum())
        starts = ragged.offsets_of(self._counts)
        for pool, numbers in zip(self._pools, self._numbers):
            guessed = pool.pseudo_labelled(np.ones(len(pool.labelled.counts), bool), self._fit)
            gold[ragged.ranges(starts[numbers], self._counts[numbers])] = guessed.targets
        return _labelled_by(self._sequences, gold)


def scarce_choices(data: RunData) -> list[str]:
    """Return the choices that have no target; or few, which miss an option, beside many unlabelled states.

    Labels from `review` lie between the options and show none of them well, so they need only be few or miss one.
    """
    is_reviewed = any(source.source.labels for source in data.sources)
    counts = [(question, count) for question, count in data.target_counts() if question.type == "choice"]
    pooled = [
        (question, count) for question, count in counts if not count or count <= data.record_count - FEWEST_STATES
    ]
    labels = data.frequencies().labels_by_name() if pooled else {}
    scarce = []
    for question, count in pooled:
        signs = (count <= _FEW_AN_OPTION * len(question.options), not labels[question.name] >= set(question.options))
        if any(signs) if is_reviewed and 2 * count <= data.record_count else all(signs):
            scarce.append(question.name)
    return scarce


def _question_names(sequences: pa.Table) -> np.ndarray:
    """Return the name of each question. One that does not repeat may have none, since its row has only its digest."""
    which, stored = distinct(pc.list_flatten(sequences["asked"].combine_chunks()))
    names = {asked_digest(spelled): unspelled(spelled).name for spelled in stored if len(spelled) > DIGEST_BYTES}
    return np.array([names.get(asked_digest(question), "") for question in stored], "O")[which]


class Clusters:
    """Moves the options of scarce choices to where their states lie, unless a check speaks against it.

    Attributes:
        verdicts: A sentence for each choice, which says what became of it.
        rows: The keys and the weights of each moved choice's options.
        vectors: Those of the states that were read.
    """

    def __init__(self, model: PackedDecisionModel, collator: JevCollator, sequences: pa.Table, names: Sequence[str]):
        self.verdicts = list[str]()
        self.rows = list[tuple[np.ndarray, torch.Tensor]]()
        self._sequences = sequences
        asked = _question_names(sequences)
        counts = find_spans(ragged.values_of(sequences["input_ids"]), collator.processor.markers, False)[-1]
        gold, teacher = (ragged.values_of(sequences[column]) for column in ("gold", "teacher"))
        targets = np.where(np.repeat(ragged.sums(gold, counts) > 0, counts), gold, teacher)
        self._guessed = np.zeros(len(gold))
        # Copies of a text would be each other's neighbours, so one stands for all: one with a target, if any has.
        order = np.argsort(ragged.sums(targets, counts) == 0, kind="stable")
        digests = ragged.values_of(with_a_digest_a_question(sequences)["state_digests"])
        askings = np.column_stack([np.unique(asked, return_inverse=True)[1], digests])[order]
        is_first = np.isin(np.arange(len(asked)), order[np.unique(askings, axis=0, return_index=True)[1]])
        wanted = _with_gold(sequences, np.repeat(is_first & np.isin(asked, names), counts))
        frozen = read_frozen(text_reader(model), collator, wanted, 1)
        for name in sorted(set(names) - set(asked[frozen.numbers] if frozen else ())):
            self.verdicts.append(f"The question {show(name)} is not learnt from its texts, since too few were read")
        if frozen is None:
            return
        self.vectors = frozen.problem.vectors.numpy()
        for name in np.unique(asked[frozen.numbers]):
            problem = frozen.problem.select(is_asked := asked[frozen.numbers] == name)
            places = ragged.ranges(ragged.offsets_of(counts)[frozen.numbers[is_asked]], problem.counts)
            pairs, columns = np.unique(problem.pairs, return_inverse=True)
            states = problem.vectors[problem.states].numpy()
            known = dense(problem, pairs, targets[places])
            clustering = Clustering(states, frozen.meanings[pairs, :-1].numpy(), known)
            if objection := _objection(clustering):
                outcome = "is left to its labels" if known.any() else "is left as the encoder answers it"
                self.verdicts.append(f"The question {show(name)} {outcome}, since {objection}")
                continue
            centres, guesses = clustering.fit()
            weights = pad(_SCALE * torch.from_numpy(centres).float(), (0, 1))
            self.rows.append((frozen.keys[pairs], head_of(model).as_rows(weights, frozen.instructions[pairs])))
            is_sure = (guesses > _SURE) & ~known.any(1, keepdims=True)
            self._guessed[places] = is_sure[ragged.owners(problem.counts), columns]
            labels = f"{known.any(1).sum():,} with a label"
            self.verdicts.append(f"The question {show(name)} is learnt from where {len(states):,} texts lie, {labels}")

    def sequences(self) -> Dataset:
        """Return the sequences that got a sure guess, with that as their only label."""
        return _labelled_by(self._sequences, self._guessed)


def _objection(clustering: Clustering) -> str | None:
    """Say why moving the options might do harm, if it might. The limits were chosen on validation data."""
    wanted = max(_FEWEST_CLUSTERED, _FEWEST_AN_OPTION * len(clustering.names))
    if (count := len(clustering.vectors)) < wanted:
        return f"learning from texts alone takes {wanted:,} different ones, and there are {count:,}"
    if (agreement := clustering.agreement()) < _LEAST_AGREEMENT:
        return f"similar texts seldom get the same option: {agreement:.2f}, where {_LEAST_AGREEMENT} is needed"
    return None
