"""What can be known of a backbone without its weights: where its files are, and what kind of model they hold."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from msgspec import ValidationError

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike

from .options import LOCAL, Hub

DECISION_FILE = "decision.json"
# By family, the file that marks it. The first can be imported, and `pipeline("decision")` answers with the second.
HEAD_FILES = {"Kev": "head.pt", "K2-Type": "pointer_head.safetensors"}
_PIPELINE_FILES = {"d3 or pplx-decider": "readout.safetensors", "AutoTrust": "judge_config.json"}
_OTHER_FILES = {"Clef": "joint_head_config.json", "decider": "decider_config.json", "Laya": "rl_agent_config.json"}
PROCESSOR_FILE = "jev_processor.json"
ENSEMBLE_FILE = "jev_ensemble.json"


class UnsupportedBackbone(ValueError):
    """The backbone cannot give each question the answer that it would get if asked alone.

    >>> try:
    ...     processors.check_backbone(backbone, attn_implementation="flash_attention_2")
    ... except processors.UnsupportedBackbone as error:
    ...     print(error)
    flash attention cannot take the mask that isolates questions; use sdpa
    """


def find_file(name: PathLike, file: str, hub: Hub = LOCAL) -> str | None:
    """Return a file of a model's folder or Hub repository, if it has one."""
    if os.path.isabs(name) and not os.path.isdir(name):
        raise FileNotFoundError(f"{name}: no such folder")
    if os.path.isdir(name):  # an export opens without the wait for transformers
        path = os.path.join(name, hub.subfolder or "", file)
        return path if os.path.isfile(path) else None
    from transformers.utils import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub.location())


@contextmanager
def reading(path: PathLike, text: str | bytes | None = None) -> Iterator[Any]:
    """Yield the object in one of a model's JSON files. Whatever goes wrong in taking it apart is blamed on the file."""
    try:
        if not isinstance(content := json.loads(Path(path).read_bytes() if text is None else text), dict):
            raise TypeError("it holds no JSON object")
        yield content
    except (
        json.JSONDecodeError,
        UnicodeError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        ValidationError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged: {cause}") from None


def read_json(name: PathLike, file: str, hub: Hub = LOCAL) -> dict[str, Any]:
    """Return the object in one of a model's JSON files. It is empty if the model has no such file."""
    if (path := find_file(name, file, hub)) is None:
        return {}
    with reading(path) as saved:
        return saved


def check_version(path: PathLike, saved: dict[str, Any], newest: int) -> int:
    """Take the format version out of a file's content, and return it if this release can read it."""
    version = saved.pop("format_version", None)
    if version not in range(1, newest + 1):
        raise ValueError(f"{path} has format version {version}; this release reads up to {newest}")
    return version


def check_config(name: PathLike, hub: Hub = LOCAL) -> str | None:
    """Return the `model_type` in a model's `config.json`.

    transformers would fail on a damaged one without naming it, and would follow one that points to a pickle.
    """
    if (path := find_file(name, "config.json", hub)) is None:
        return None
    with reading(path) as config:
        model_type = config["model_type"].strip()
    if ".safetensors" not in (weights := str(config.get("transformers_weights") or ".safetensors")):
        raise UnsupportedBackbone(f"{name} has its weights in {weights}, and we read no pickle")
    return model_type


def check_reachable(name: PathLike, file: str, hub: Hub = LOCAL) -> None:
    """Raise for a file that was not found, unless the folder or the Hub has said that there is none."""
    path = "/".join(filter(None, [hub.subfolder, file]))
    if os.path.isdir(name) or try_to_load_from_cache(
        os.fspath(name), path, Path(hub.cache_dir) if hub.cache_dir else None, hub.revision
    ):
        return
    if constants.HF_HUB_OFFLINE or hub.local_files_only:
        raise FileNotFoundError(
            f"{name} is not a folder, and its {file} is not in the cache; offline, it cannot be fetched"
        )


def commit_of(name: PathLike, hub: Hub = LOCAL) -> str | None:
    """Return the commit that a Hub model's files come from, or None for a folder. The cache names a folder after it."""
    path = None if os.path.isdir(name) else find_file(name, "config.json", hub)
    commit = re.search(r"snapshots[/\\]([0-9a-f]{40})[/\\]", path or "")
    return commit[1] if commit else None


def public_name(name: str) -> str:
    """Return a name that may be published. Of anything but a name on the Hub, that is only the last part."""
    if re.fullmatch(r"hf://.*|[^/\\]*|\w[\w.-]*/\w[\w.-]*", name) and not os.path.exists(name):
        return name
    return os.path.basename(os.path.abspath(name.partition("?")[0]))


def refuse_static_embeddings(name: PathLike, hub: Hub) -> None:
    path = find_file(name, "modules.json", hub)
    if path and b"StaticEmbedding" in Path(path).read_bytes():
        raise UnsupportedBackbone(f"{name} is a static embedding model, and has no transformer to run or to train")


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


class Kind(Enum):
    """Each value is the file that tells the kind. The first one found decides."""

    DECISION_MODEL = PROCESSOR_FILE
    EXPORT = "jev_export.json"
    ENSEMBLE = ENSEMBLE_FILE
    SENTENCE_ENCODER = "modules.json"
    LANGUAGE_MODEL = "config.json"
    SERVER = "a URL"
    UNKNOWN = "none of those"


OURS = (Kind.DECISION_MODEL, Kind.EXPORT, Kind.ENSEMBLE)


def is_url(name: PathLike) -> bool:
    return os.fspath(name).lower().startswith(("http://", "https://"))


def kind_of(name: PathLike, hub: Hub = LOCAL) -> Kind:
    if is_url(name):
        return Kind.SERVER
    kinds = () if os.path.isfile(name) else (kind for kind in Kind if kind.value.endswith(".json"))
    is_export = all(os.path.isfile(os.path.join(name, file)) for file in ("model.onnx", "labels.json"))  # of any age
    return next(
        (kind for kind in kinds if find_file(name, kind.value, hub)), Kind.EXPORT if is_export else Kind.UNKNOWN
    )
