"""What a model's folder holds beside its weights: temperatures, the record of its run, and its card."""

import json
import os
from pathlib import Path
from typing import TypedDict

from transformers import PreTrainedConfig

from jev_dataset.display.markdown import code, table
from jev_dataset.io.outputs import staged_file
from jev_dataset.records.values import JsonObject

from .metrics import Metrics
from .summary import Summary
from .wording import beside_baseline

RUN_FILE = "jev_run.json"
_USE = """```python
from processors import Predictor  # from the package jev-dataset

predict = Predictor.from_pretrained("FOLDER_OR_HUB_ID")
predict({"state": "...", "questions": {"late": {"type": "noul", "instructions": "Is the parcel late?"}}})
```"""


class BesideFrozen(TypedDict):
    """A bi-encoder before and after fine-tuning, on the closing table's split. `kept` is True for the frozen one."""

    kept: bool
    frozen: Metrics | None
    tuned: Metrics | None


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


def _write(path: Path, text: str) -> None:
    with staged_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def store_temperatures(folder: Path, config: PreTrainedConfig, temperatures: dict[str, float]) -> None:
    """Set the temperatures in `config.json`. An adapter's folder gets that file from `config`."""
    path = folder / "config.json"
    saved = json.loads(path.read_bytes() if path.exists() else config.to_json_string())
    _write(path, json.dumps({**saved, "temperatures": temperatures}, indent=2) + "\n")
    if (folder / RUN_FILE).exists():
        run = json.loads((folder / RUN_FILE).read_bytes())
        run.update(temperatures=temperatures, recalibrated=True)
        store_run(folder, run)


def _public(name: str) -> str:
    """A card gets published, so of a local path it keeps only the last part."""
    return os.path.basename(os.path.abspath(name)) if os.path.exists(name) or os.path.isabs(name) else name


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
    facts: list[list[str]] = [
        ["backbone", code(run["backbone"])],
        ["data", ", ".join(map(code, run["data"]))],
        ["steps", "none: the head was fitted on the frozen encoder" if is_frozen else steps],
        ["options", str(run["processor"]["option_layout"])],
        ["longest state", f"{run['processor']['max_state']:,} tokens"],
        ["temperature", temperatures or "1 (not calibrated)"],
    ]
    sections = [
        "---\nlibrary_name: transformers\ntags:\n- jev\n- decision\n---",
        "# A typed decision model",
        "It answers `choice`, `score` and `noul` (yes/no) questions about a state, with a probability for each option.",
        _USE,
        "## Training",
        table(["setting", "value"], facts),
        "## Metrics",
        _metrics(run),
    ]
    return "\n\n".join(sections) + "\n"


def store_run(folder: Path, run: RunRecord) -> None:
    run = {**run, "backbone": _public(run["backbone"]), "data": list(map(_public, run["data"]))}
    _write(folder / RUN_FILE, json.dumps({"format_version": 1, **run}, indent=2) + "\n")
    _write(folder / "README.md", _card(run))
