"""What a model's folder holds beside its weights: temperatures, the record of its run, and its card."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from jev_dataset.display.markdown import block, code, table
from jev_dataset.errors import warn
from jev_dataset.records.values import JsonObject

from ..artifacts.folder import CARD, RUN_FILE, SPARE_CARD, Files, read_documents, write_files
from ..backbones.files import public_name
from ..policy.policy import Policy
from ..predictor import Predictor
from .bootstrap import Intervals
from .metrics import Metrics
from .summary import SourceMean, Summary
from .wording import beside_baseline

_USE = """```python
from processors import Predictor  # from the package jev-dataset

predict = Predictor.from_pretrained("FOLDER_OR_HUB_ID")
predict({"state": "...", "questions": {"late": {"type": "noul", "instructions": "Is the parcel late?"}}})
```"""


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
    data: list[str]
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
        "---\nlibrary_name: transformers\ntags:\n- jev\n- decision\n---",
        "# A typed decision model",
        "It answers `choice`, `score` and `noul` (yes/no) questions about a state, with a probability for each option.",
        _use(run),
        "## Training",
        table(["setting", "value"], facts),
        "## Metrics",
        _metrics(run),
    ]
    return "\n\n".join(sections) + "\n"


def _write_all(folder: Path, files: Files) -> None:
    if SPARE_CARD in files:
        warn(f"{folder / CARD} was edited, so it stays. The model's new card is {SPARE_CARD} beside it.")
    write_files(folder, files)


def _run_files(documents: Mapping[str, str], run: RunRecord) -> dict[str, str]:
    """Return the run's record and its card.

    The card takes the README's place unless that is no longer what the earlier run gave.
    """
    run = {**run, "backbone": public_name(run["backbone"]), "data": list(map(public_name, run["data"]))}
    earlier = _card(json.loads(documents[RUN_FILE])) if RUN_FILE in documents else None
    card = CARD if documents.get(CARD, earlier) == earlier else SPARE_CARD
    return {RUN_FILE: json.dumps({"format_version": 1, **run}, indent=2) + "\n", card: _card(run)}


def recalibrated(documents: Mapping[str, str], policy: Policy) -> dict[str, str]:
    """Return the run's record and the card, with new temperatures."""
    if RUN_FILE not in documents:
        return {}
    return _run_files(
        documents, json.loads(documents[RUN_FILE]) | {"temperatures": policy.temperatures, "recalibrated": True}
    )


def store_run(folder: Path, run: RunRecord) -> None:
    _write_all(folder, _run_files(read_documents(folder), run))


def store_calibration(folder: Path, predictor: Predictor, policy: Policy, run: RunRecord | None = None) -> None:
    """Write the policy, with the run's record and the card that show it."""
    documents = read_documents(folder)
    documents = _run_files(documents, run) if run else recalibrated(documents, policy)
    artifacts = replace(predictor.artifacts, policy=policy, documents=documents)
    _write_all(folder, {**artifacts.files(), **predictor.scorer.policy_files(folder, policy)})
