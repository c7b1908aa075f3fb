"""The end of a run: puts the model in place, then calibrates and scores it as saved, which is how it is served."""

import gc
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

from jev_dataset.errors import JevError, setting, warn
from jev_dataset.example import example_records

from ..encoding.frequencies import Frequencies, save_frequencies
from ..evaluation.calibration import fit_temperatures, fit_thresholds, warn_of_collapse
from ..evaluation.card import RunRecord, store_calibration, store_run
from ..evaluation.evaluate import Evaluation
from ..evaluation.metrics import Outcomes
from ..evaluation.scored import Scored
from ..evaluation.scoring import score_model
from ..evaluation.summary import SummaryOptions, summarise
from ..inference.predictor import Predictor
from .data import RunData
from .folder import FROZEN, STAGING, move_in
from .recipe import Recipe
from .result import EXAMPLE_MESSAGE, Run

_ABSURD = 1e8  # no working model has a weight this large


class _Scores(NamedTuple):
    """A model's temperatures, its Brier score on validation, and its answers beside the baseline's on `split`."""

    temperatures: dict[str, float]
    brier: float = float("nan")
    split: str | None = None
    answers: tuple[Scored, Scored] | None = None
    validation: Scored | None = None


def _has_diverged(folder: Path) -> bool:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors = map(file.get_tensor, file.keys())
            if not all(bool((each.abs() < _ABSURD).all()) for each in tensors if each.is_floating_point()):
                return True
    return False


def _answers(predictor: Predictor, data: RunData, split: str, frequencies: Frequencies) -> tuple[Scored, Scored] | None:
    if (records := data.records(split)) is None:
        return None
    try:
        scored, baseline = score_model(predictor, records, frequencies, f"Scoring {split}")
    except JevError as error:  # the model is trained; a fault in held-out data must not cost it
        warn(f"The {split} split was not scored: {error}")
        return None
    own = scored.tags["source"]
    scored.tags["source"] = np.where(own == "", data.source_names(split)[scored.records], own)
    return scored, baseline


def _score(predictor: Predictor, recipe: Recipe, data: RunData, frequencies: Frequencies) -> _Scores:
    found = _Scores({})
    if answers := _answers(predictor, data, "validation", frequencies):
        temperatures = fit_temperatures(answers[0])
        tempered = answers[0].tempered(temperatures)
        found = _Scores(
            temperatures, float(Outcomes(tempered).brier.mean()), "validation", (tempered, answers[1]), tempered
        )
    split = recipe.eval_split or "test"
    if split != "validation" and (answers := _answers(predictor, data, split, frequencies)):
        found = found._replace(split=split, answers=(answers[0].tempered(found.temperatures), answers[1]))
    return found


def _place(staged: Path, folder: Path, record: RunRecord, frequencies: Frequencies) -> None:
    save_frequencies(frequencies, staged)
    move_in(staged, folder)
    store_run(folder, record)


def _choose(
    folder: Path, recipe: Recipe, data: RunData, record: RunRecord, frequencies: Frequencies
) -> tuple[Predictor, _Scores]:
    """Score the model in `folder`, and put the frozen fit there if it is better. One model is loaded at a time."""

    def load(place: Path) -> Predictor:
        gc.collect()
        return Predictor.from_pretrained(place, str(recipe.arguments.device), **recipe.reloading)

    frozen = _score(load(folder / FROZEN), recipe, data, frequencies) if (folder / FROZEN).exists() else None
    predictor = load(folder)
    tuned = _score(predictor, recipe, data, frequencies)
    if frozen is None:
        return predictor, tuned
    before, after = (Outcomes(each.answers[0]).summary() if each.answers else None for each in (frozen, tuned))
    record["frozen"] = {"kept": frozen.brier < tuned.brier, "frozen": before, "tuned": after}
    if not frozen.brier < tuned.brier:  # the Brier score weighs both accuracy and confidence
        return predictor, tuned
    del predictor
    _place(folder / FROZEN, folder, record, frequencies)
    return load(folder), frozen


def finish(folder: Path, recipe: Recipe, data: RunData, record: RunRecord) -> Run:
    frequencies, staged = data.frequencies(), folder / STAGING
    if _has_diverged(staged):
        if not (folder / FROZEN).exists():
            raise ValueError(f"training diverged, so no model was saved; try a lower {setting('learning_rate')}")
        warn(f"Fine-tuning diverged, so the frozen head was kept. Try a lower {setting('learning_rate')}.")
        staged = (folder / FROZEN).rename(staged / FROZEN)
        record["frozen"] = {"kept": True, "frozen": None, "tuned": None}
    questions = data.question_set()
    record["questions"] = list(questions.defaults.questions or ()) or None
    for place in filter(Path.exists, (staged, folder / FROZEN)):
        questions.save(place)
    _place(staged, folder, record, frequencies)
    try:
        predictor, scores = _choose(folder, recipe, data, record, frequencies)
    except Exception:
        warn(f"The model is saved in {folder}, but scoring it failed. `calibrate` and `evaluate` can try again.")
        raise
    run, predictor.name = Run(recipe.arguments.output_dir, predictor, None, record), folder.resolve().name
    record["temperatures"] = predictor.model.config.temperatures = scores.temperatures
    options = SummaryOptions() if recipe.error_rate is None else SummaryOptions(recipe.error_rate)
    if scores.validation and (recipe.error_rate is not None or data.table):
        predictor.model.config.thresholds, run.safe = fit_thresholds(scores.validation, options.error_rate)
    elif recipe.error_rate is not None:
        warn("No thresholds were stored, for want of a labelled validation split.")
    if scores.answers and scores.split:
        summary, title = summarise(*scores.answers, options), f"{predictor.name} on the {scores.split} split"
        record["split"], record["metrics"] = scores.split, summary
        run.evaluation = Evaluation(title, summary, scores.answers[0], data.records(scores.split))
        warn_of_collapse(*scores.answers)
    if recipe.example:
        run.example = predictor({**example_records()["test"][0], "state": EXAMPLE_MESSAGE})
    store_calibration(folder, predictor.model.config, scores.temperatures, predictor.model.config.thresholds, record)
    return run
