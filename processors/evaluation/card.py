"""What a model's folder holds beside its weights: temperatures, the record of its run, and its card."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, cast

from huggingface_hub import ModelCard

from jev_dataset.card import add_our_tags, with_header
from jev_dataset.display.markdown import block, code, table, with_section
from jev_dataset.records.values import JsonObject

from ..artifacts.folder import CARD, RUN_FILE, read_documents, write_files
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
