"""`calibrate`: temperature scaling and its thresholds, written to a model's folder with the record and the card."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
from huggingface_hub import ModelCard
from typing_extensions import Unpack

from jev_dataset.card import add_our_tags, with_header
from jev_dataset.display import Block, Grid, Line, Result, paragraph
from jev_dataset.errors import checks_keywords, setting, warn
from jev_dataset.io.outputs import PathLike, check_new_folder, staged_folder
from jev_dataset.markdown import block, code, table, with_section
from jev_dataset.reader import Data, Purpose, Reader
from jev_dataset.records.questions import KINDS
from jev_dataset.records.values import JsonObject

from ..artifacts.folder import CARD, RUN_FILE, read_documents, write_files
from ..artifacts.frequencies import count_own_labels
from ..artifacts.policy import Policy, Thresholds, is_temperature
from ..artifacts.questions import QuestionSet
from ..artifacts.thresholds import check_error_rate
from ..backbones import OURS, PROCESSOR_FILE, kind_of, public_name
from ..inference.predict import defaults_of, path_of
from ..options import AnsweringOptions, Hub, ModelArguments
from ..predictor import Model, Predictor
from .fitting import fit_policy, is_enough, too_little, unseen
from .metrics import Metrics, Outcomes
from .scored import Scored
from .scoring import OffTopic, against, best_rate, in_words, off_topic_answers, score_model
from .summary import Intervals, SourceMean, Summary
from .wording import beside_baseline, stored_thresholds

_USE = """```python
from processors import Predictor  # from the package jev-dataset

predict = Predictor.from_pretrained("FOLDER_OR_HUB_ID")
predict({"state": "...", "questions": {"late": {"type": "noul", "instructions": "Is the parcel late?"}}})
```"""
_ENOUGH = 30  # answers to tell a model from chance


class BesideFrozen(TypedDict):
    """The closing figures before and after fine-tuning. `kept` is True if the frozen backbone was kept."""

    kept: bool
    frozen: Metrics | None
    tuned: Metrics | None


class HeldOutMean(SourceMean):
    intervals: Intervals


class HeldOut(TypedDict):
    """The figures on the sources that training never saw."""

    untrained: HeldOutMean
    trained: HeldOutMean


class RunRecord(TypedDict):
    """What `jev_run.json` holds."""

    backbone: str
    base_model: str | None  # the backbone, if it came from the Hub
    data: list[str]
    data_commits: list[str | None]  # of each source that came from the Hub
    processor: JsonObject
    steps: int
    epochs: float
    learning_rate: float
    token_budget: int | None
    seconds: float
    losses: list[float | None]
    temperatures: dict[str, float]
    split: str | None
    metrics: Summary | None
    frozen: BesideFrozen | None
    questions: list[str] | None
    untrained: Metrics | None  # the backbone's own, on the same split, where it can answer
    held_out: HeldOut | None


def _use(run: RunRecord) -> str:
    if not (names := run.get("questions")):
        return _USE
    listed = ", ".join(map(code, names[:50])) + ", and more" * (len(names) > 50)
    example = _USE[: _USE.index("predict({")] + f'predict("Your text")["answers"][{names[0]!r}]\n'
    usage = block(example.removeprefix("```python\n").rstrip(), "python")
    return f"It remembers its questions, which are in `jev_questions.json`: {listed}.\n\n{usage}"


def _metrics(run: RunRecord) -> str:
    if not run["metrics"]:
        return "The data had no labelled validation or test split, so the model was not scored."
    groups = {"all": run["metrics"], **run["metrics"]["by"]["type"]}
    header, rows = beside_baseline("type", groups, ("accuracy", "nll", "brier", "ece"))
    when = " The temperature was fitted again afterwards." if run.get("recalibrated") else ""
    heading = f"On the {code(str(run['split']))} split, with the label-frequency baseline in brackets.{when}"
    return f"{heading}\n\n{table(header, rows)}"


def _card(run: RunRecord) -> str:
    temperatures = ", ".join(f"{kind} {value:.3f}" for kind, value in run["temperatures"].items())
    is_frozen = not run["steps"] or ((beside := run.get("frozen")) and beside["kept"])
    steps = f"{run['steps']:,} at a learning rate of {run['learning_rate']:.2g}"
    if is_frozen:
        steps = "none: the head was fitted on the frozen encoder"
    if (held_out := run.get("held_out")) and held_out.get("kept_untrained"):  # as an earlier release stored it
        steps = "none: the untrained backbone did better on the held-out sources"
    facts: list[list[str]] = [
        ["backbone", code(run["backbone"])],
        ["data", ", ".join(map(code, run["data"]))],
        ["steps", steps],
        ["options", str(run["processor"]["option_layout"])],
        ["longest state", f"{run['processor']['max_state']:,} tokens"],
        ["temperature", temperatures or "1 (not calibrated)"],
    ]
    sections = [
        "# A typed decision model",
        "It answers `choice`, `score` and `noul` (yes/no) questions about a state, with a probability for each option.",
        _use(run),
        "## Training",
        table(["setting", "value"], facts),
        "## Metrics",
        _metrics(run),
    ]
    return "\n\n".join(sections) + "\n"


def _published(run: RunRecord) -> RunRecord:
    """Return a run's record without what may be private: local paths, and the sources that its records name."""
    metrics = run["metrics"] and {**run["metrics"], "by": {**run["metrics"]["by"], "source": {}}}
    names = {"backbone": public_name(run["backbone"]), "data": list(map(public_name, run["data"]))}
    return cast(RunRecord, {**run, **names, "metrics": metrics})


def run_files(documents: Mapping[str, str], run: RunRecord) -> dict[str, str]:
    """Return the run's record and its card. Our part of the card lies between markers, and the rest stays as it is."""
    run = _published(run)
    card = ModelCard(with_header(documents.get(CARD, "")))
    header = card.data
    if RUN_FILE in documents:
        earlier = json.loads(documents[RUN_FILE])
        if "base_model" not in earlier:  # a release that wrote no markers
            card.text = card.text.replace(_card(earlier), "")
        elif header.get("base_model") == earlier["base_model"]:
            header["base_model"] = None
    header["library_name"] = header.get("library_name") or "transformers"
    add_our_tags(header)
    header["base_model"] = run.get("base_model") or header.get("base_model")
    card.text = with_section(card.text, "model", _card(run))
    saved = {"format_version": 1, "base_model": None, **run}
    return {RUN_FILE: json.dumps(saved, indent=2) + "\n", CARD: str(card)}


def recalibrated(documents: Mapping[str, str], policy: Policy) -> dict[str, str]:
    """Return the run's record and the card, with new temperatures."""
    if RUN_FILE not in documents:
        return {}
    return run_files(
        documents, json.loads(documents[RUN_FILE]) | {"temperatures": policy.temperatures, "recalibrated": True}
    )


def store_run(folder: Path, run: RunRecord) -> None:
    write_files(folder, run_files(read_documents(folder), run))


def store_calibration(folder: Path, predictor: Predictor, policy: Policy, run: RunRecord | None = None) -> None:
    """Write the policy, with the run's record and the card that show it."""
    documents = read_documents(folder)
    documents = run_files(documents, run) if run else recalibrated(documents, policy)
    artifacts = replace(predictor.artifacts, policy=policy, documents=documents)
    write_files(folder, {**artifacts.files(), **predictor.scorer.policy_files(folder, policy)})


def warn_of_collapse(scored: Scored, baseline: Scored, predictor: Predictor | None) -> None:
    """Warn if the answers are no better than guesses, or if their NLL is not even 1% below the label frequencies'."""
    advice = f" Try more training, {predictor.scorer.poor_advice}." if predictor else ""
    chance = 1 / scored.counts
    hits = Outcomes(scored).correct.sum()
    is_chance = len(scored) >= _ENOUGH and hits <= chance.sum() + 2 * np.sqrt((chance * (1 - chance)).sum())
    rates = f"it is right {hits / len(scored):.1%} of the time, and a guess {chance.mean():.1%}"
    guesses = f"The model is no better than chance: {rates}. "
    has_collapsed = Outcomes(scored).nll.sum() > 0.99 * Outcomes(baseline).nll.sum()
    # An uncalibrated model can have a poor NLL and still be right far more often.
    has_collapsed &= hits <= (usual := Outcomes(baseline).correct.sum()) + 2 * np.sqrt(usual)
    collapse = "The model has collapsed to the label frequencies: its answers tell no more than the baseline's."
    if is_chance or has_collapsed:
        warn((guesses * bool(is_chance) + collapse * bool(has_collapsed)).strip() + advice)


@dataclass(repr=False)
class Calibration(Result):
    """The fitted temperatures, and the metrics on the fitting data. `stored_in` is None for a model in memory."""

    temperatures: dict[str, float]
    before: Metrics
    after: Metrics
    stored_in: str | None
    thresholds: Thresholds | None = None
    _policy: Policy | None = None  # None if there was too little data to store one
    off_topic: OffTopic | None = None

    def to_dict(self) -> dict[str, Any]:
        content = {"temperatures": self.temperatures, "before": self.before, "after": self.after}
        return {**content, "thresholds": self.thresholds, "off_topic": self.off_topic}

    def _blocks(self) -> Iterator[Block]:
        stages = {"before": self.before, "after": self.after}
        rows = [
            (stage, metrics["accuracy"], metrics["nll"], metrics["brier"], metrics["ece"])
            for stage, metrics in stages.items()
        ]
        yield Grid(f"On {self.after['questions']:,} questions", ["", "accuracy", "NLL", "Brier", "ECE"], rows)
        listed = ", ".join(f"{kind} {value:.3f}" for kind, value in self.temperatures.items())
        if self._policy:
            yield Line(f"Stored the temperatures {listed} in {self.stored_in or 'the predictor'}")
        if self._policy and self.thresholds:
            yield paragraph(stored_thresholds(self._policy))
        if self.off_topic:
            yield paragraph(in_words(self.off_topic))


@checks_keywords
def calibrate(
    model: Model,
    data: Data,
    *,
    by_type: bool = False,
    error_rate: float | None = None,
    unfamiliar_rate: float | None = None,
    off_topic: Data | None = None,
    output: PathLike | None = None,
    split: str | None = None,
    **options: Unpack[AnsweringOptions],
) -> Calibration:
    """Fit a temperature on held-out data, and store it in the model's folder, or in the given `Predictor`.

    Args:
        by_type: Fit one temperature for each question type.
        error_rate: Also store each question's safe threshold at this rate. A model that has thresholds keeps its rate.
        unfamiliar_rate: The share of ordinary states that may go to review as unfamiliar. At first it is 0.05.
        off_topic: Texts that fit none of the options. Without `unfamiliar_rate`, they choose it.
        output: A new folder for a calibrated copy, with the same weights. An untrained backbone needs one.
        split: By default the only one, or validation.
        options: For reading the data, and for loading the model.

    >>> found = processors.calibrate(processors.Predictor.from_pretrained(model), "data", by_type=True)
    >>> list(found.temperatures)
    ['choice', 'score', 'noul']
    """
    folder = None if output else path_of(model)
    if not output and folder is None and not isinstance(model, Predictor):
        raise ValueError(f"a list of models has no folder to keep a calibration in; give {setting('output')}")
    if folder is not None and not os.path.isdir(folder):
        raise FileNotFoundError(f"{folder}: no such folder; for a model on the Hub, give {setting('output')}")
    if folder is not None and kind_of(folder) not in OURS:
        advice = f"give {setting('output')} for a calibrated copy, or `train` with {setting('freeze_backbone')}"
        raise FileNotFoundError(f"{folder} has no {PROCESSOR_FILE}, so it is not a decision model; {advice}")
    if output:
        check_new_folder(output)
    check_error_rate(error_rate or 0)
    check_error_rate(unfamiliar_rate or 0, "unfamiliar_rate")
    reader = Reader.of(data, split, options, Purpose(defaults_of(model, Hub.of(options)), unknown_labels="note"))
    records = reader.stored(reader.choose("validation"))
    if reader.split == "test":
        warn("Fitting on the test split makes its figures too good.")
    predictor = Predictor.open(model, ModelArguments.of(options))
    with reader.locating():
        scored, baseline = score_model(predictor, records, count_own_labels(records))
    old = predictor.policy
    held_out = unseen(scored, predictor.trained_on, reader.name)
    usable = {kind: value for kind, value in old.temperatures.items() if is_temperature(value)}
    before = Outcomes((held_out or scored).tempered(Policy(usable))).summary()
    if not is_enough(held_out):
        if output:
            raise ValueError(too_little(held_out))
        warn(too_little(held_out))
        return Calibration(dict.fromkeys(KINDS, 1.0) | usable, before, before, None, old.thresholds)
    rate = old.error_rate if error_rate is None else error_rate
    others = None if off_topic is None else off_topic_answers(predictor, off_topic, "validation", options)
    if unfamiliar_rate is None and others:
        unfamiliar_rate = best_rate(held_out, others)
    if (others or unfamiliar_rate) and not old.familiarity:
        warn("This model keeps no centroids of its training states, so it cannot tell what is unfamiliar.")
    policy = fit_policy(old, held_out, rate, unfamiliar_rate, by_type)
    warn_of_collapse(scored.tempered(policy), baseline, predictor)
    if folder is not None:
        store_calibration(Path(folder), predictor, policy)
    predictor.policy = policy
    predictor.documents |= recalibrated(predictor.documents, policy)
    if output:
        if predictor.questions is None:
            predictor.question_set = QuestionSet(QuestionSet.of([records], reader.settled).defaults)
        with staged_folder(output) as staged:
            predictor.save_pretrained(staged)
    after = Outcomes(held_out.tempered(policy)).summary()
    stored_in = os.fspath(output) if output else folder
    caught = against(policy, held_out, others) if others else None
    return Calibration(policy.temperatures, before, after, stored_in, policy.thresholds, policy, caught)
