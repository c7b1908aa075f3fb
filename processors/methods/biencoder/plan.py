"""The bi-encoder's plan: fit the head on the frozen encoder, and then fine-tune both."""

import math
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from accelerate.utils import broadcast_object_list
from datasets import Dataset, concatenate_datasets
from transformers import PreTrainedConfig, TrainerCallback

from jev_dataset.errors import setting, warn
from jev_dataset.records.questions import Question
from jev_dataset.records.record import Record, to_dataset, to_table

from ... import ragged
from ...artifacts.frequencies import count_labels
from ...artifacts.states import Familiarity, unit
from ...backbones import Kind, UnsupportedBackbone, kind_of
from ...collator import JevCollator
from ...encoding.columns import Columns
from ...encoding.prompts import DEFAULT_PROMPT
from ...evaluation.metrics import Outcomes
from ...model import PackedDecisionModel
from ...modeling.readout import HeadFit
from ...packing import as_one_pack
from ...predictor import Predictor
from ...preparing import TINY
from ...processor import JevProcessor
from ...training.closing import Assessment, Closing, Fitted, has_diverged
from ...training.data import RunData
from ...training.folder import FROZEN, STAGING
from ...training.plan import ENOUGH_STEPS, Choice, FineTune, Plan, check_continuation
from ...training.recipe import Recipe
from ...traits import describe
from ...tuning import RecordingCollator
from .. import FOR_READING
from .cross_validation import cross_validated
from .few_labels import (
    DROP_TOKENS,
    FEW_SEQUENCES,
    FEWEST_STATES,
    MOST_STATES,
    SOFTENING,
    Clusters,
    Sharpening,
    Unlabelled,
    scarce_choices,
    with_options_as_states,
)
from .frozen import Frozen, read_frozen
from .layout import read_sentence_encoder
from .logistic import Problem, fit_weights
from .readout import head_of, text_reader
from .texts import parse_batch

_DRAWN = 30  # vectors for each option of the widest question
_FEWEST = 300
_MOST = 4000
_STRENGTH = 0.05
_NEW_WEIGHT = 4  # a row of a new option counts so many times
_TEXT_SPREAD = 0.6
_MOST_OPTIONS = 0.8  # the share of options that must repeat
_OFTEN = 50  # an option repeats if so many records of the sample offer it
_OFTEN_SHARE = 0.2  # or this share of them
_ENOUGH_RECORDS = 27_000  # of all epochs together
_MOST_EPOCHS = 8
_FEWEST_RECORDS = 16
_STEPS = 850
_FEWEST_FOLDED = 50
_MOST_FOLDED = 5000
_MANY_SOURCES = 8
_MOST_ADDED = 5000
_FAMILIAR_CHARACTERS = 600_000  # reading a state costs little here


def widened(records: Dataset, questions: Mapping[str, Question]) -> Dataset:
    """Return the records, with every option that the model will have. A new one must win against them all."""

    def wide(asked: Question) -> Question:
        whole = questions.get(asked.name)
        if (
            whole is None
            or asked[1:3] != whole[1:3]
            or asked.type != "choice"
            or not set(asked.options) <= set(whole.options)
        ):
            return asked
        soft, teacher = (
            weights and [dict(zip(asked.options, weights)).get(name, 0.0) for name in whole.options]
            for weights in (asked.soft, asked.teacher)
        )
        label = None if asked.label is None else whole.options.index(asked.options[asked.label])
        return whole._replace(label=label, soft=soft, teacher=teacher)

    columns = Columns(records.with_format("arrow")[:])
    pairs = zip(columns.states, columns.stored_questions())
    return to_dataset((Record(state, list(map(wide, stored)), None), len(state)) for state, stored in pairs)


@torch.autocast("cpu", enabled=False)
def fit_further(
    model: PackedDecisionModel,
    collator: JevCollator,
    new: Frozen,
    questions: Mapping[str, Question],
    familiarity: Familiarity | None,
    new_tags: Collection[str],
) -> None:
    """Fit the new rows beside the head's earlier answers. The earlier states are taken to have none of the `new_tags`.

    The encoder stays as it is. Vectors are drawn around the centroids of the earlier training states and labelled by
    the earlier head, so that they hold each answer in place unless the new rows say otherwise.

    An older model has no centroids, and the vectors of its options' texts stand in.
    """
    head = head_of(model)
    problem = new.problem
    is_known = np.isin(new.keys, head.keys.cpu().numpy())
    weights = head.table.detach().float().cpu()[np.searchsorted(head.keys.cpu().numpy(), new.keys) * is_known]
    # A new option starts in the direction of its examples, at half the size of the learnt ones.
    rows = np.repeat(problem.states, problem.counts)
    targets = torch.from_numpy(problem.targets).float()
    means = torch.zeros_like(weights[:, :-1]).index_add(
        0, torch.from_numpy(problem.pairs), problem.vectors[rows] * targets[:, None]
    )
    if (known := torch.from_numpy(is_known)).any():
        size = weights[known, :-1].norm(dim=1).mean() / 2
        bias = weights[known, -1].mean()
        start = torch.nn.functional.pad(size * torch.nn.functional.normalize(means), (0, 1), value=float(bias))
        weights[~known] = start[~known]

    template = collator.processor.encode_batch(to_table([Record('""', list(questions.values()), None)]))
    asked = parse_batch(collator([as_one_pack(template)]))
    pairs = np.searchsorted(new.keys, asked.pairs).clip(max=len(new.keys) - 1)
    is_here = new.keys[pairs] == asked.pairs
    is_tag = np.array([name in new_tags for name in questions])
    was_possible = is_known.copy()  # the answers that an earlier state may have had
    was_possible[pairs[is_here & is_tag[asked.question_of] & (asked.levels == 0)]] = True
    kept = (ragged.sums(~is_here, asked.counts) == 0) & (ragged.sums(is_here & was_possible[pairs], asked.counts) > 0)
    pairs = pairs[kept[asked.question_of]]
    counts = asked.counts[kept]
    parts = [problem]
    if kept.any():
        texts = unit(new.meanings[known, :-1].numpy())
        source = familiarity or Familiarity(texts, np.ones(len(texts)), _TEXT_SPREAD, np.zeros(0))
        vectors = torch.from_numpy(source.sample(size := int(np.clip(_DRAWN * counts.max(), _FEWEST, _MOST))))
        states = np.repeat(np.arange(size), len(counts))
        pairs = np.tile(pairs, size)
        counts = np.tile(counts, size)
        drawn = Problem(vectors, states, counts, states * 0, pairs, pairs * 0.0)
        drawn.targets = np.exp(
            ragged.log_softmax(np.where(was_possible[pairs], drawn.biased_logits(weights), -np.inf), counts)
        )
        is_new = ragged.sums(problem.targets * ~was_possible[problem.pairs], problem.counts) > 0
        parts += [drawn, *[problem.select(is_new)] * (_NEW_WEIGHT - 1)]
    head.update_table(new.keys, fit_weights(Problem.join(parts), weights, _STRENGTH))
    model.config.learnt_pairs = len(head.keys) - 1


def _options_repeat(sample: pa.Table) -> bool:
    """Tell whether most options come again and again, under the same instructions."""
    columns = Columns(
        sample.set_column(sample.column_names.index("state"), "state", pa.nulls(len(sample), pa.string()))
    )
    texts, _, instructions, options = columns.texts(DEFAULT_PROMPT)
    counts = np.unique(np.repeat(instructions, columns.option_counts) * len(texts) + options, return_counts=True)[1]
    return counts[counts >= max(2, min(_OFTEN, _OFTEN_SHARE * len(sample)))].sum() / counts.sum() >= _MOST_OPTIONS


def _is_general(recipe: Recipe, samples: Sequence[pa.Table]) -> bool:
    """Tell whether a sentence encoder is trained on many tasks. A new head would lose what it can do on other ones."""
    sources = sum(len(sample["source"].unique()) for sample in samples)
    return sources >= _MANY_SOURCES and kind_of(recipe.start, recipe.hub) is Kind.SENTENCE_ENCODER


def why_not_apart(recipe: Recipe, samples: Sequence[pa.Table]) -> str | None:
    """Say why this run should not read each text on its own, if it should not."""
    if not describe(recipe.start, recipe.hub).two_way:
        return "the backbone is a decoder"
    if recipe.example:
        return "the example shows a shared state; the bi-encoder would be quicker"
    if recipe.loading.weights.get("attn_implementation") == "flex_attention" or recipe.arguments.torch_compile:
        return "a bi-encoder's batches have no static shape to compile for"
    if not all(map(_options_repeat, samples)) and not _is_general(recipe, samples):
        advice = f"a language model as the backbone, such as {FOR_READING}, does far better"
        return f"the records have questions of their own. On those, {advice}"
    try:
        read_sentence_encoder(recipe.start, recipe.hub)
    except UnsupportedBackbone as error:
        return str(error)
    return None


def _asks_for_steps(recipe: Recipe) -> bool:
    return recipe.arguments.max_steps > 0 or "num_train_epochs" in recipe.given


def _asks_to_tune(recipe: Recipe) -> bool:
    return bool(recipe.lora_rank) or "learning_rate" in recipe.given


def _suits_folds(recipe: Recipe, data: RunData) -> bool:
    """Tell whether the data has no validation split, and is small enough that none should be taken from it."""
    if not recipe.freeze_backbone or _asks_for_steps(recipe):
        return False
    if recipe.streaming or recipe.init_from or any(source.stored or source.source.weight for source in data.sources):
        return False
    if any("validation" in source.reader.splits or source.source.labels for source in data.sources):
        return False
    return _FEWEST_FOLDED <= sum(len(source.labelled()) for source in data.sources) <= _MOST_FOLDED


def _is_addition(recipe: Recipe, data: RunData) -> bool:
    """Tell whether a trained model gets so few more rows that fine-tuning on them alone would make it forget."""
    asks_to_tune = _asks_to_tune(recipe) or recipe.class_weight
    if (
        not data.earlier.defaults.questions
        or recipe.streaming
        or asks_to_tune
        or any(source.stored for source in data.sources)
    ):
        return False
    tables = [source.labelled() for source in data.sources]
    if (rows := sum(map(len, tables))) > _MOST_ADDED:
        return False
    labels = count_labels(tables).labels_by_name()
    has_all = all(labels[name] >= set(question.options) for name, question in data.earlier.by_name().items())
    return not has_all or rows < (data.earlier_states or _MOST_ADDED) / 2


class BiEncoderPlan(Plan):
    shuffles_options = False
    suits_short_texts = True
    _may_fold = True  # folds would not measure a choice whose options are moved afterwards
    _has_guesses = False

    @classmethod
    def suggest(cls, recipe: Recipe, samples: Sequence[pa.Table]) -> Choice | None:
        reason = "the backbone is an encoder and the options repeat, so each text is read only once"
        if not all(map(_options_repeat, samples)):
            reason = "there are many tasks, and the encoder's own similarity carries over to new ones"
        return None if why_not_apart(recipe, samples) else Choice("bi-encoder", reason)

    def __init__(self, recipe: Recipe, data: RunData, processor: JevProcessor) -> None:
        self.rehearses = self.suits_short_texts and not _asks_for_steps(recipe) and _is_addition(recipe, data)
        data.hold_out(not (self.rehearses or _suits_folds(recipe, data)))
        data.clustered = scarce_choices(data)
        super().__init__(recipe, data, processor)
        self._stays_frozen = recipe.freeze_backbone
        is_few = self.suits_short_texts and (data.sequence_count or math.inf) <= FEW_SEQUENCES
        self.is_few_shot = is_few and data.only_choices and not (recipe.freeze_backbone or self.rehearses)
        has_pool = data.unlabelled_count >= max(FEWEST_STATES, data.sequence_count or 0)
        self._spreads_labels = is_few and has_pool and not self.rehearses
        if self.is_few_shot and data.has_targets:
            self.sequences = with_options_as_states(self.sequences, processor).shuffle(seed=self.arguments.seed)

    def _fit_further(self, model: PackedDecisionModel, collator: JevCollator) -> tuple[HeadFit, Fitted] | None:
        questions = self.data.question_set().by_name()
        familiarity = self.data.earlier_policy.familiarity
        encoded = self.processor.encode_dataset(widened(self.data.records("train"), questions))
        if (new := read_frozen(text_reader(model), collator, encoded, 1)) is None:
            return None
        self.say("There are few new rows, so the encoder stays as it is, and the head keeps its earlier answers")
        fit_further(model, collator, new, questions, familiarity, self.data.earlier.new_tags(questions))
        extended = familiarity and familiarity.extended(new.problem.vectors.numpy())
        return HeadFit(new.sequences, len(new.keys), new.covered), Fitted(extended)

    def _add_guessed(self, model: PackedDecisionModel, guessed: Dataset) -> int:
        """Add sequences with guessed labels to those that fine-tuning reads, and count them."""
        # Ranks must train on the same rows, and rounding may give each of them other guesses.
        if len(more := Dataset(broadcast_object_list([guessed.data.table])[0])):
            model.recorder.add(torch.tensor(ragged.values_of(more.data["state_digests"])))
        if len(more) and not self._stays_frozen:
            parts = [self.sequences] * self.data.has_targets + [more]
            self.sequences = concatenate_datasets(parts).shuffle(seed=self.arguments.seed)
            self.sequence_count = len(self.sequences)
        return len(more)

    def _add_unlabelled(self, model: PackedDecisionModel, unlabelled: Unlabelled) -> None:
        count = self.data.unlabelled_count
        if added := self._add_guessed(model, unlabelled.sequences()):
            self.say(f"Of the {count:,} rows with no label, {added:,} take their neighbours' label and are trained on")
        else:
            self.say(f"The {count:,} rows with no label are left out, since they did not help to guess held-out labels")

    def _fit_with_clusters(self, model: PackedDecisionModel) -> tuple[HeadFit, Fitted]:
        """Fit the head on whatever targets there are, and then give the scarce choices what their states say."""
        data = self.data
        sequences = data.mixed_sequences(self.processor, MOST_STATES)
        clusters = Clusters(model, JevCollator(self.processor), sequences, data.clustered)
        for verdict in clusters.verdicts:
            self.say(verdict)
        if clusters.rows and not (self._stays_frozen or _asks_for_steps(self.recipe) or _asks_to_tune(self.recipe)):
            self._stays_frozen = True
            self.say("The encoder stays as it is, since fine-tuning on guesses gains little", "num_train_epochs")
        self._spreads_labels &= not clusters.rows
        self._may_fold = not (
            clusters.rows and any(count for asked, count in data.target_counts() if asked.name in data.clustered)
        )
        fit, fitted = self._fit_head(model) if data.has_targets else (HeadFit(len(self.sequences), 0, 1.0), Fitted())
        if not clusters.rows:
            return fit, fitted
        for keys, weights in clusters.rows:
            head_of(model).update_table(keys, weights)
        model.config.learnt_pairs = len(head_of(model).keys) - 1
        model.recorder.add(torch.tensor(ragged.values_of(sequences["state_digests"])))
        self._has_guesses = bool(self._add_guessed(model, clusters.sequences()))
        familiarity = fitted.familiarity if fitted.out_of_fold else Familiarity.fit(clusters.vectors)
        return replace(fit, pairs=model.config.learnt_pairs), replace(fitted, familiarity=familiarity)

    def _fit_head(self, model: PackedDecisionModel) -> tuple[HeadFit, Fitted]:
        data = self.data
        processor = self.processor
        collator = JevCollator(processor, teacher_mix=data.teacher_mix)
        if self.rehearses and (fit := self._fit_further(model, collator)):
            return fit
        records = data.records("train") if self._may_fold and _suits_folds(self.recipe, data) else None
        sequences = self.sequences if records is None else data.balanced(processor.encode_dataset(records))
        if (
            frozen := read_frozen(text_reader(model), RecordingCollator(model, processor, data.teacher_mix), sequences)
        ) is None:
            return HeadFit(0, 0, 0.0), Fitted()
        if self._spreads_labels:
            self._add_unlabelled(
                model, Unlabelled(model, collator, frozen, data.unlabelled_sequences(processor, MOST_STATES))
            )
        out_of_fold = None
        if records is not None and frozen.covered == 1 and Columns(records.with_format("arrow")[:]).has_label.any():
            self.say(f"All {frozen.sequences:,} records train the head, and cross-validation calibrates it")
            out_of_fold = cross_validated(model, processor, records, frozen)
        familiarity = Familiarity.fit(frozen.problem.vectors.numpy())
        return head_of(model).fit_frozen(model.config, frozen), Fitted(familiarity, out_of_fold)

    def prepare(self, model: PackedDecisionModel) -> None:
        recipe = self.recipe
        if self.data.unlabelled_count and not (self._spreads_labels or self.data.clustered):
            self.say(f"{self.data.unlabelled_count:,} training rows have no label, and are left out")
        check_continuation(recipe, self.data, self.processor.renames, self.rehearses)
        device = self.fitting_device
        sequences = self.sequences
        self.say("Fitting the head on the frozen encoder, which takes one pass over the states")
        with torch.autocast(device.type, torch.bfloat16, enabled=self.arguments.bf16):
            fit, fitted = (self._fit_with_clusters if self.data.clustered else self._fit_head)(model.to(device).eval())
        self._has_table = bool(fit.pairs)
        if recipe.freeze_backbone and fit.pairs and isinstance(sequences, Sized) and fit.sequences < len(sequences):
            warn(f"The head was fitted on a sample of {fit.sequences:,} of the {len(sequences):,} training sequences.")
        wants_steps = not (self._stays_frozen or self.rehearses) or fit.covered < 1 or _asks_for_steps(recipe)
        self._needs_trainer = wants_steps and (self.data.has_targets or (self._has_guesses and not self._stays_frozen))
        if self._stays_frozen:
            model.backbone.requires_grad_(False)
        if recipe.backbone != TINY:  # there is no marker to learn, and they are half the work
            model.get_input_embeddings().requires_grad_(False)
        has_all_states = not self.rehearses or bool(self.data.earlier_policy.familiarity)
        self.fitted = replace(fitted, characters=_FAMILIAR_CHARACTERS * has_all_states)

    def train(self, model: PackedDecisionModel, fine_tune: FineTune) -> None:
        """Keep the frozen fit, in case fine-tuning does harm."""
        if not self._needs_trainer:
            return self.save(model, STAGING)
        self.warn_of_forgetting()
        if self._has_table:
            self.save(model, FROZEN)
        fine_tune(self._softened(model) if self.suits_short_texts else [])

    def finish(self, closing: Closing) -> tuple[Predictor, Assessment]:
        """Keep the frozen fit or the fine-tuned model, whichever has the lower Brier score on validation."""
        record = closing.record
        frozen_fit = closing.folder / FROZEN
        of_frozen = self.fitted
        if frozen_fit.exists() and has_diverged(closing.staged):
            warn(f"Fine-tuning diverged, so the frozen head was kept. Try a lower {setting('learning_rate')}.")
            closing.staged = frozen_fit.rename(closing.staged / FROZEN)
            record["frozen"] = {"kept": True, "frozen": None, "tuned": None}
        elif record["steps"]:
            self.fitted = replace(self.fitted, familiarity=None)
        predictor, tuned = super().finish(closing)
        if not frozen_fit.exists():
            return predictor, tuned
        del predictor
        frozen = closing.score(frozen_fit, of_frozen)[1]
        before, after = (
            Outcomes(scores.answers[0]).summary() if scores.answers else None for scores in (frozen, tuned)
        )
        is_kept = frozen.brier < tuned.brier  # that score weighs both accuracy and confidence
        record["frozen"] = {"kept": is_kept, "frozen": before, "tuned": after}
        if is_kept:
            closing.place(frozen_fit)
        return closing.load(closing.folder), frozen if is_kept else tuned

    def _softened(self, model: PackedDecisionModel) -> list[TrainerCallback]:
        if self.is_few_shot and self.drop_tokens is None:
            self.drop_tokens = DROP_TOKENS
            self.say(f"Each step leaves out {DROP_TOKENS:.0%} of the states' tokens", "drop_tokens")
        if not self._has_table or self.recipe.freeze_backbone or self.recipe.init_from:
            return []
        head_of(model).table.data *= SOFTENING
        return [Sharpening()] * self.is_few_shot

    def budget(self, sample: pa.Table, lengths: np.ndarray, ceiling: int) -> int:
        """Return the tokens of a pack.

        Options cost next to nothing, so only the states count against the device's limit.
        """
        states = [np.argmax(ids == self.processor.markers.question) + 1 for ids in sample["input_ids"].to_numpy()]
        records = 2 * _FEWEST_RECORDS
        count = self.sequence_count
        if count is not None:
            if not self.data.only_choices:
                records = min(records, max(_FEWEST_RECORDS, count * self.epochs(0) // _STEPS))
            records = max(records, count // (2 * ENOUGH_STEPS))
        return math.ceil(lengths.mean() * min(records, max(1, ceiling / float(np.mean(states)))))

    def epochs(self, steps_an_epoch: float) -> int:
        return max(1, min(_MOST_EPOCHS, round(_ENOUGH_RECORDS / (self.sequence_count or 1))))

    def learning_rate(self, config: PreTrainedConfig) -> float:
        return min(1e-4, max(2e-5, 1e-4 * 384 * 6 / config.hidden_size / getattr(config, "num_hidden_layers", 6)))
