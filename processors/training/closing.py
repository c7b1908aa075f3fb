"""The end of a run: calibrates and scores the model as it was saved, so the figures are those of what is served."""

from dataclasses import dataclass
from pathlib import Path

from jev_dataset.errors import JevError, warn
from jev_dataset.example import example_records

from ..encoding.frequencies import Frequencies, save_frequencies
from ..evaluation.calibration import fit_temperatures, warn_of_collapse
from ..evaluation.card import RunRecord, store_run, store_temperatures
from ..evaluation.evaluate import Evaluation
from ..evaluation.metrics import Outcomes
from ..evaluation.scored import Scored
from ..evaluation.scoring import score_model
from ..evaluation.summary import SummaryOptions, summarise
from ..inference.predictor import Predictor
from .data import RunData
from .recipe import Recipe
from .result import EXAMPLE_MESSAGE, Run


@dataclass
class _Candidate:
    """A saved model, with its calibrated answers and the baseline's on `split`."""

    folder: Path
    predictor: Predictor
    split: str = "validation"
    scores: tuple[Scored, Scored] | None = None

    def score(self, data: RunData, split: str, frequencies: Frequencies) -> None:
        if (records := data.records(split)) is None:
            return
        try:
            scored, baseline = score_model(self.predictor, records, frequencies, f"Scoring {split}")
        except JevError as error:  # the model is trained; a fault in held-out data must not cost it
            warn(f"The {split} split was not scored: {error}")
            return
        config = self.predictor.model.config
        if split == "validation":
            config.temperatures = fit_temperatures(scored)
        self.split, self.scores = split, (scored.tempered(config.temperatures), baseline)

    @property
    def brier(self) -> float:
        return float(Outcomes(self.scores[0]).brier.mean()) if self.scores else float("nan")


def _calibrated(folder: Path, recipe: Recipe, data: RunData, frequencies: Frequencies) -> _Candidate:
    options = {
        key: recipe.loading[key] for key in ("trust_remote_code", "attn_implementation") if key in recipe.loading
    }
    candidate = _Candidate(folder, Predictor.from_pretrained(folder, str(recipe.arguments.device), **options))
    candidate.score(data, "validation", frequencies)
    return candidate


def _candidates(tuned: Path, frozen: Path, recipe: Recipe, data: RunData, frequencies: Frequencies) -> list[_Candidate]:
    """The model to keep, and then any other. The Brier score decides, since it weighs both accuracy and confidence."""
    if not frozen.exists():
        return [_calibrated(tuned, recipe, data, frequencies)]
    start = _calibrated(frozen, recipe, data, frequencies)
    try:
        end = _calibrated(tuned, recipe, data, frequencies)
    except ValueError as error:
        if "not finite" not in str(error):
            raise
        warn("Fine-tuning diverged, so the frozen head was kept. Try a lower learning rate.")
        return [start]
    return [start, end] if start.brier < end.brier else [end, start]


def finish(tuned: Path, frozen: Path, recipe: Recipe, data: RunData, record: RunRecord) -> tuple[Run, Path]:
    """The run, and which of the two folders holds its model. Only a fine-tuned bi-encoder has a `frozen` one."""
    frequencies = data.frequencies()
    candidates = _candidates(tuned, frozen, recipe, data, frequencies)
    if (wanted := recipe.eval_split or "test") != "validation":
        for candidate in candidates:
            candidate.score(data, wanted, frequencies)
    kept = candidates[0]
    predictor, run = kept.predictor, Run(recipe.arguments.output_dir, kept.predictor, None, record)
    predictor.model.name_or_path, predictor.name = run.output_dir, Path(run.output_dir).resolve().name
    record["temperatures"] = predictor.model.config.temperatures
    if kept.scores:
        summary, title = summarise(*kept.scores, SummaryOptions()), f"{predictor.name} on the {kept.split} split"
        record["split"], record["metrics"] = kept.split, summary
        run.evaluation = Evaluation(title, summary, kept.scores[0], data.records(kept.split))
        warn_of_collapse(*kept.scores)
    if frozen.exists():
        metrics = {each.folder: Outcomes(each.scores[0]).summary() for each in candidates if each.scores}
        record["frozen"] = {"kept": kept.folder == frozen, "frozen": metrics.get(frozen), "tuned": metrics.get(tuned)}
    if recipe.example:
        run.example = predictor({**example_records()["test"][0], "state": EXAMPLE_MESSAGE})
    save_frequencies(frequencies, kept.folder)
    store_temperatures(kept.folder, predictor.model.config, record["temperatures"])
    store_run(kept.folder, record)
    return run, kept.folder
