"""Tells other projects' models whose answers come from a head or a prompt that their `config.json` does not name."""

import json
from pathlib import Path
from typing import Any

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike

from ..options import LOCAL, Hub
from .errors import UnsupportedBackbone
from .files import find_file, read_json

DECISION_FILE = "decision.json"
# By family, the file that marks it. The first can be imported, and `pipeline("decision")` answers with the second.
HEAD_FILES = {"Kev": "head.pt", "K2-Type": "pointer_head.safetensors"}
_PIPELINE_FILES = {"d3 or pplx-decider": "readout.safetensors", "AutoTrust": "judge_config.json"}
_OTHER_FILES = {"Clef": "joint_head_config.json", "decider": "decider_config.json", "Laya": "rl_agent_config.json"}


def _own_head(name: PathLike, files: dict[str, str], hub: Hub) -> str | None:
    found = (f"the head of {family}, in {file}" for family, file in files.items() if find_file(name, file, hub))
    return next(found, None)


def pipeline_head(name: PathLike, hub: Hub) -> str | None:
    """Name a model's decision head, if it has one of those that transformers reads."""
    if read_json(name, "config.json", hub).get("model_type") == "jev":
        return "the head of transformers' JevForDecision"
    if "codes" in read_json(name, "decision_config.json", hub):
        return "the head of d3 or pplx-decider, in decision_config.json"
    return _own_head(name, _PIPELINE_FILES, hub)


def has_other_head(name: PathLike, hub: Hub) -> bool:
    """Tell whether a model has a head that the pipeline would pass over."""
    return bool(_own_head(name, HEAD_FILES | _OTHER_FILES, hub))


def has_own_pipeline(name: PathLike, hub: Hub) -> bool:
    return "decision" in (read_json(name, "config.json", hub).get("custom_pipelines") or ())


def why_pipeline_only(name: PathLike, hub: Hub = LOCAL) -> str | None:
    """Say what a model has that transformers' `pipeline("decision")` follows and no layout of ours does, if any."""
    if head := pipeline_head(name, hub):
        return head
    if has_own_pipeline(name, hub):
        return "a decision pipeline of its own, named in config.json"
    if find_file(name, "decision_template.jinja", hub):
        return "a decision prompt of its own, in decision_template.jinja"
    decision = read_json(name, DECISION_FILE, hub)
    if decision.get("chat_template") or decision.get("adapter") or decision.get("noul_options") == ["false", "true"]:
        return f"a decision prompt or an adapter of its own, in {DECISION_FILE}"
    return None


def cross_encoder_settings(name: PathLike, hub: Hub = LOCAL) -> dict[str, Any]:
    """Return what a `CrossEncoder` was saved with. Any other model has nothing, and so has one without its modules."""
    settings = read_json(name, "config_sentence_transformers.json", hub)
    return settings if settings.get("model_type") == "CrossEncoder" and find_file(name, "modules.json", hub) else {}


def refuse_foreign(name: PathLike, hub: Hub = LOCAL, for_pointer: bool = False) -> None:
    """Refuse a model that would answer here without its own head.

    Args:
        for_pointer: Whether it is to get a pointer head, as a checkpoint that is being imported does.
    """
    for family, file in () if for_pointer else HEAD_FILES.items():
        if find_file(name, file, hub):
            advice = f"make a model of it with `jev-dataset import {name} -o DIR`, or `processors.import_checkpoint`"
            raise FileNotFoundError(f"{name} looks like a {family} checkpoint; {advice}")
    if reason := why_pipeline_only(name, hub):
        advice = (
            f"`label` and `evaluate` ask it through transformers' pipeline, if you give no {setting('option_layout')}"
        )
        raise UnsupportedBackbone(f"{name} has {reason}, which no layout reads; {advice}")
    if head := _own_head(name, _OTHER_FILES, hub):
        raise UnsupportedBackbone(f"{name} has {head}, which we do not read; run it with its own project's code")
    if cross_encoder_settings(name, hub):
        modules = json.loads(Path(str(find_file(name, "modules.json", hub))).read_bytes())
        if len(modules) > 1:
            kinds = ", ".join(module["type"].rpartition(".")[2] for module in modules)
            raise UnsupportedBackbone(f"{name} is a CrossEncoder of {kinds}; we read only a lone sequence classifier")
