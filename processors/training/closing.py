"""The end of a run: puts the model in place, then calibrates and scores it as saved, which is how it is served."""

import gc
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

from jev_dataset.display.terminal import note
from jev_dataset.errors import JevError, JevWarning, setting, warn
from jev_dataset.example import example_records
from jev_dataset.records.questions import KINDS

from ..artifacts.folder import CARD, RUN_FILE, move_in, read_documents, read_trained_on, write_files
from ..artifacts.frequencies import Frequencies
from ..artifacts.trained_on import TrainedOn
from ..evaluation.calibration import warn_of_collapse
from ..evaluation.card import RunRecord, store_calibration, store_run
from ..evaluation.cross_fitting import cross_fitted
from ..evaluation.evaluate import Evaluation
from ..evaluation.fitting import (
    count_states,
    fit_policy,
    fit_temperatures,
    is_enough,
    too_little,
    warn_of_partial_record,
)
from ..evaluation.metrics import Metrics, Outcomes
from ..evaluation.naming import question_titles
from ..evaluation.scored import Scored
from ..evaluation.scoring import logits_of, score_logits, score_model
from ..evaluation.summary import Summary, SummaryOptions, summarise
from ..methods import method_of
from ..policy.familiarity import Familiarity
from ..policy.policy import Policy
from ..predictor import Predictor
from .balancing import fit_offsets
from .data import RunData
from .folder import FROZEN, STAGING
from .held_out import held_out_mean, held_out_records, untrained_backbone
from .plan import Fitted
from .recipe import Recipe
from .result import EXAMPLE_MESSAGE, Run

_ABSURD = 1e8  # no working model has a weight this large
_TABLE_RATE = 0.05
CROSS_VALIDATED = "cross-validated train"


Answers = tuple[Scored, Scored]  # a model's before any temperature, and the baseline's


class _Scores(NamedTuple):
    """A model's policy, its Brier score on validation, and its answers under that policy on `split`."""

    policy: Policy
    brier: float
    split: str | None
    answers: Answers | None
    held_out: Scored | None


def _has_diverged(folder: Path) -> bool:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors = map(file.get_tensor, file.keys())
            if not all(bool((tensor.abs() < _ABSURD).all()) for tensor in tensors if tensor.is_floating_point()):
                return True
    return False


def _answers(predictor: Predictor, data: RunData, split: str, frequencies: Frequencies) -> Answers | None:
    if (records := data.records(split)) is None:
        return None
    try:
        scored, baseline = score_model(predictor, records, frequencies, f"Scoring {split}")
    except JevError as error:  # the model is trained; a fault in held-out data must not cost it
        warn(f"The {split} split was not scored: {error}")
        return None
    sources = scored.tags["source"]
    scored.tags["source"] = np.where(sources == "", data.source_names(split)[scored.records], sources)
    scored.tags["question"] = question_titles(scored)
    return scored, baseline


def _unseen(answers: Answers | None, trained_on: TrainedOn, split: str) -> Answers | None:
    """Leave out the states that are in the training data too, and say how many they are."""
    if answers is None:
        return None
    scored, baseline = answers
    is_seen = trained_on.holds(scored.tags["copy"])
    if is_seen.any():
        warn(f"The {split} split shares {count_states(scored, is_seen)} with the training data, so they are left out.")
    return None if is_seen.all() else (scored.select(~is_seen), baseline.select(~is_seen))


def _familiarity(predictor: Predictor, data: RunData, fitted: Fitted) -> Familiarity | None:
    """Return the model's familiarity.

    Unless a plan had the vectors of the training states at hand, a sample of them is read once more.
    """
    if fitted.familiarity or not (fitted.has_all_states and predictor.processor.layout.has_state_vectors):
        return fitted.familiarity
    states = data.some_states(predictor.processor.method.plan_class().familiar_characters)
    return Familiarity.fit(predictor.scorer.state_vectors(states)) if states else None


def _tagged(answers: Answers, tunes: bool) -> Scored:
    """Mark whether these answers may choose the temperature."""
    scored = answers[0]
    return replace(scored, tags={**scored.tags, "tunes": np.full(len(scored), tunes)})


def _score(predictor: Predictor, recipe: Recipe, data: RunData, frequencies: Frequencies, fitted: Fitted) -> _Scores:
    """Calibrate and score one model.

    The temperature comes from the validation split. Thresholds also use the test rows of a table that we split.
    """
    unfitted = Policy(familiarity=_familiarity(predictor, data, fitted))
    predictor.policy = unfitted
    if recipe.class_weight and len(predictor.trained_on):
        validation = None if fitted.out_of_fold else data.records("validation")
        parts = logits_of(predictor, validation, "Scoring validation") if validation else [fitted.out_of_fold]
        predictor.policy = unfitted = replace(unfitted, offsets=fit_offsets(frequencies, list(filter(None, parts))))
    by_split = {}
    if fitted.out_of_fold:
        by_split[CROSS_VALIDATED] = score_logits([fitted.out_of_fold.with_offsets(unfitted.offsets)], frequencies)
    for split in dict.fromkeys(["validation", recipe.eval_split or "test"]):
        if answers := _unseen(_answers(predictor, data, split, frequencies), predictor.trained_on, split):
            by_split[split] = answers
    tuning = by_split.get(CROSS_VALIDATED) or by_split.get("validation")
    held_out = _tagged(tuning, True) if tuning else None
    if (
        held_out
        and not fitted.out_of_fold
        and "test" in by_split
        and all(source.is_one_table for source in data.sources)
    ):
        held_out = Scored.join([held_out, _tagged(by_split["test"], False)])
    rate = _TABLE_RATE if recipe.error_rate is None and data.table else recipe.error_rate

    def fit(scored: Scored) -> Policy:
        if not is_enough(scored):
            return unfitted
        tuned_on = scored.select(scored.tags["tunes"])
        temperatures = fit_temperatures(tuned_on) if is_enough(tuned_on) else dict.fromkeys(KINDS, 1.0)
        return fit_policy(unfitted, scored, temperatures, rate, recipe.unfamiliar_rate)

    policy = fit(held_out) if held_out else unfitted
    brier = float(Outcomes(tuning[0].tempered(policy)).brier.mean()) if tuning else float("nan")
    if not by_split:
        return _Scores(policy, brier, None, None, held_out)
    if held_out and not predictor.trained_on.is_whole:
        warn_of_partial_record("the validation split")
    split, (scored, baseline) = by_split.popitem()
    decided = cross_fitted(scored, policy, held_out, fit) if held_out else scored.decided(policy)
    return _Scores(policy, brier, split, (decided, baseline), held_out)


def _without_own_texts(summary: Summary, scored: Scored) -> Summary:
    """Leave out of a published summary the options of questions that only one record asks."""
    titles = {
        title
        for title, members in scored.by("question").items()
        if len(set(scored.tags["key"][members])) == 1 < len(set(scored.tags["copy"][members].tolist()))
    }
    questions = {title: group.copy() for title, group in summary["by"]["question"].items()}
    for title in questions.keys() - titles:
        questions[title].pop("options", None)
    unoffered = {title: labels for title, labels in summary["unoffered"].items() if title in titles}
    return {**summary, "unoffered": unoffered, "by": {**summary["by"], "question": questions}}


def _place(staged: Path, folder: Path, record: RunRecord, frequencies: Frequencies) -> None:
    frequencies.save(staged)
    earlier_run = read_documents(folder).get(RUN_FILE)  # it tells `store_run` what an earlier run put in the card
    write_files(staged, {"training_args.bin": None, CARD: None, RUN_FILE: earlier_run})
    move_in(staged, folder)
    store_run(folder, record)


def _choose(
    folder: Path, recipe: Recipe, data: RunData, record: RunRecord, frequencies: Frequencies, fitted: Fitted
) -> tuple[Predictor, _Scores]:
    """Score the model in `folder`, and put the frozen fit there if it is better. One model is loaded at a time."""

    def load(place: Path) -> Predictor:
        gc.collect()
        return Predictor.from_pretrained(place, str(recipe.arguments.device), **recipe.reloading.keywords())

    frozen = _score(load(folder / FROZEN), recipe, data, frequencies, fitted) if (folder / FROZEN).exists() else None
    predictor = load(folder)
    is_tuned = record["steps"] and not record["frozen"]
    tuned = _score(predictor, recipe, data, frequencies, replace(fitted, familiarity=None) if is_tuned else fitted)
    if frozen is None:
        return predictor, tuned
    before, after = (Outcomes(scores.answers[0]).summary() if scores.answers else None for scores in (frozen, tuned))
    record["frozen"] = {"kept": frozen.brier < tuned.brier, "frozen": before, "tuned": after}
    if not frozen.brier < tuned.brier:  # the Brier score weighs both accuracy and confidence
        return predictor, tuned
    del predictor
    gc.collect()
    _place(folder / FROZEN, folder, record, frequencies)
    return load(folder), frozen


def _untrained(
    folder: Path, recipe: Recipe, data: RunData, record: RunRecord, frequencies: Frequencies
) -> Metrics | None:
    """Return the backbone's own figures on the closing table's split."""
    split = next((name for name in (recipe.eval_split or "test", "validation") if data.records(name) is not None), None)
    if split is None or (predictor := untrained_backbone(recipe, record)) is None:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JevWarning)  # the trained model's scoring gives those that matter
        answers = _unseen(_answers(predictor, data, split, frequencies), read_trained_on(folder), split)
    return Outcomes(answers[0]).summary() if answers else None


def finish(folder: Path, recipe: Recipe, data: RunData, record: RunRecord, fitted: Fitted) -> Run:
    frequencies = data.frequencies()
    staged = folder / STAGING
    if _has_diverged(staged):
        if not (folder / FROZEN).exists():
            raise ValueError(f"training diverged, so no model was saved; try a lower {setting('learning_rate')}")
        warn(f"Fine-tuning diverged, so the frozen head was kept. Try a lower {setting('learning_rate')}.")
        staged = (folder / FROZEN).rename(staged / FROZEN)
        record["frozen"] = {"kept": True, "frozen": None, "tuned": None}
    plan = method_of(str(record["processor"]["option_layout"])).plan_class()
    plan.after_trainer(staged, recipe)
    record["questions"] = list(data.question_set().defaults.questions or ()) or None
    _place(staged, folder, record, frequencies)
    try:
        held_out = held_out_records(data)
        untrained = held_out_mean(untrained_backbone(recipe, record), held_out) if held_out else None
        if plan.shows_untrained and not untrained:
            record["untrained"] = _untrained(folder, recipe, data, record, frequencies)
        predictor, scores = _choose(folder, recipe, data, record, frequencies, fitted)
        if untrained and (trained := held_out_mean(predictor, held_out)):
            record["held_out"] = {"untrained": untrained, "trained": trained}
    except Exception:
        warn(f"The model is saved in {folder}, but scoring it failed. `calibrate` and `evaluate` can try again.")
        raise
    run = Run(recipe.arguments.output_dir, predictor, None, record)
    predictor.name = folder.resolve().name
    predictor.policy = policy = scores.policy
    record["temperatures"] = policy.temperatures or dict.fromkeys(KINDS if scores.held_out else (), 1.0)
    if not policy.temperatures and (scores.held_out or (data.table and not recipe.init_from)):
        note(too_little(scores.held_out))
    if recipe.error_rate is not None and policy.error_rate is None:
        warn("No thresholds were stored, for want of a labelled validation split that is large enough.")
    if scores.answers and scores.split:
        rate = _TABLE_RATE if recipe.error_rate is None else recipe.error_rate
        summary = summarise(*scores.answers, SummaryOptions(rate, stored_rate=policy.error_rate))
        record["split"] = scores.split
        record["metrics"] = _without_own_texts(summary, scores.answers[0])
        records = data.records("train" if scores.split == CROSS_VALIDATED else scores.split)
        run.evaluation = Evaluation(
            f"{predictor.name} on the {scores.split} split", summary, scores.answers[0], records
        )
        run.evaluation.explainer = predictor if predictor.scorer.can_explain else None
        warn_of_collapse(*scores.answers, predictor)
    if recipe.example:
        run.example = predictor({**example_records()["test"][0], "state": EXAMPLE_MESSAGE})
    store_calibration(folder, predictor, policy, record)
    predictor.documents = read_documents(folder)
    return run
