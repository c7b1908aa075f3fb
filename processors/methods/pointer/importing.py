"""`import_checkpoint`: a Kev or K2-Type checkpoint as a model of ours."""

import json
import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel
from typing_extensions import Unpack

from jev_dataset.display import Block, Result, paragraph
from jev_dataset.errors import checks_keywords, setting, show, warn
from jev_dataset.io.outputs import PathLike, staged_folder
from jev_dataset.records.questions import KINDS

from ...artifacts.folder import Artifacts
from ...artifacts.policy import Policy, check_temperatures
from ...artifacts.states import TrainedOn
from ...backbones import HEAD_FILES, check_reachable, find_file
from ...encoding.prompts import KevPrompt
from ...model import PackedDecisionModel
from ...modeling.configuration import PackedDecisionConfig
from ...modeling.loading import freeze_pooler
from ...modeling.recording import Recorder
from ...options import Hub, Loading, LoadingOptions
from ...processor import JevProcessor, ProcessorOptions
from .readout import Pointer

_NAMES = (("q", "k"), ("query", "key"), ("q_proj", "k_proj"))
_QUESTION_ROOM = 1024
_UNCUT = 1 << 16


class _Parts(NamedTuple):
    model: PackedDecisionModel
    processor: JevProcessor
    head: Mapping[str, torch.Tensor]
    head_size: int | None
    temperature: float


@dataclass(repr=False)
class Imported(Result):
    family: str
    output: str
    path: str
    temperature: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _blocks(self) -> Iterator[Block]:
        yield paragraph(f"Wrote the {self.family} checkpoint to {self.output}. It runs on the {self.path} path.")


def _pointer_head(tensors: Mapping[str, torch.Tensor], hidden_size: int, size: int | None) -> Pointer:
    """Make a head of a checkpoint's tensors.

    Only names that say which projection is which will do: both have one shape, and a swap would not show.
    """
    shapes = {name: list(getattr(tensor, "shape", ())) for name, tensor in tensors.items()}
    for query, key in _NAMES:
        width = size or (shapes.get(f"{query}.weight") or [0])[0]
        weights = {f"{name}.weight": [width, hidden_size] for name in (query, key)}
        if shapes in (weights, weights | {f"{name}.bias": [width] for name in (query, key)}):
            head = Pointer(PackedDecisionConfig(pointer_size=width), hidden_size)
            for layer, name in ((head.query, query), (head.key, key)):
                bias = tensors.get(f"{name}.bias", torch.zeros(width))
                layer.load_state_dict({"weight": tensors[f"{name}.weight"], "bias": bias})
            return head
    listed = ", ".join(f"{show(name)} {shape}" for name, shape in list(shapes.items())[:20]) or "nothing"
    wanted = f"q.weight and k.weight of the shape [{size or 'size'}, {hidden_size}], with or without their biases"
    raise ValueError(f"the head does not fit beyond doubt. It holds {listed}; expected {wanted}")


def _start(name: str, processor: JevProcessor, loading: Loading) -> PackedDecisionModel:
    if processor.new_markers:
        raise ValueError(f"the tokenizer of {name} lacks the markers {', '.join(processor.prompt.marker_tokens)}")
    return PackedDecisionModel.from_backbone(name, processor, **loading.keywords())


def _merge_adapter(backbone: PreTrainedModel, weights: str) -> None:
    """Merge an adapter, and check that it fits.

    PEFT passes over a tensor whose name it does not expect, which would leave the base as it was.
    """
    from peft import PeftModel, get_peft_model_state_dict

    adapted = PeftModel.from_pretrained(backbone, os.path.dirname(weights))
    loaded = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    stored = load_file(weights).keys()
    if odd := (loaded - stored) or {name for name in stored - loaded if "embed_tokens" not in name or "delta" in name}:
        raise ValueError(f"the adapter does not fit its base: only one of them has {show(sorted(odd))}")
    vars(adapted.merge_and_unload()).pop("peft_config", None)
    freeze_pooler(backbone.requires_grad_())


def _kev(source: str, head_file: str, base: str | None, loading: Loading) -> _Parts:
    try:
        saved = torch.load(head_file, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise ValueError(f"head.pt in {source} is damaged, or holds more than tensors and plain values") from None
    if not isinstance(saved, dict) or not isinstance(saved.get("head"), dict) or not (base or saved.get("base")):
        keys = show(list(saved)) if isinstance(saved, dict) else type(saved).__name__
        raise ValueError(f"head.pt in {source} should hold `base` and `head`, but it holds {keys}")
    has_adapter = find_file(source, "adapter_config.json", loading.hub)
    weights = find_file(source, "adapter_model.safetensors", loading.hub)
    if (saved.get("lora") or has_adapter) and not (weights and has_adapter):
        raise FileNotFoundError(f"{source} lacks adapter_config.json or adapter_model.safetensors")
    if saved.get("option_isolation"):
        warn(
            "This checkpoint isolates options. Here a score's levels stay in sequence, so scores may differ from Kev's."
        )
    name = base or str(saved["base"])
    loading = loading.at(None if base else saved.get("base_revision"))
    layout = "isolated" if saved.get("option_isolation") else "sequential"
    settings: ProcessorOptions = {
        **loading.hub.keywords(),
        "prompt": KevPrompt(),
        "option_layout": layout,
        "max_option": _UNCUT,
    }
    processor = JevProcessor.from_backbone(name, **settings)
    model = _start(name, processor, loading)
    if weights:
        _merge_adapter(model.backbone, weights)
    return _Parts(model, processor, saved["head"], saved.get("head_dim", 256), saved.get("temperature", 1.0))


def _k2_type(source: str, head_file: str, loading: Loading) -> _Parts:
    if (described := find_file(source, "decision_config.json", loading.hub)) is None:
        raise FileNotFoundError(f"{source} has no decision_config.json")
    saved = json.loads(Path(described).read_bytes())
    settings: ProcessorOptions = {**loading.hub.keywords(), "option_layout": "sequential"}
    if length := saved.get("max_len"):
        settings |= {
            "max_len": length,
            "max_state": length - _QUESTION_ROOM if length > _QUESTION_ROOM else length // 2,
        }
    processor = JevProcessor.from_backbone(source, **settings)
    model = _start(source, processor, loading)
    return _Parts(model, processor, load_file(head_file), saved.get("head_dim"), saved.get("temperature", 1.0))


def _family(source: str, hub: Hub) -> tuple[str, str]:
    described = find_file(source, "decision_config.json", hub)
    if described and "codes" in json.loads(Path(described).read_bytes()):
        raise ValueError(f"{source} reads its answers from `codes`, and has no pointer head, so it cannot be imported")
    for family, name in HEAD_FILES.items():
        if path := find_file(source, name, hub):
            return family, path
    check_reachable(source, HEAD_FILES["Kev"], hub)
    files = " nor ".join(f"{name} ({family})" for family, name in HEAD_FILES.items())
    raise FileNotFoundError(f"{source} has neither {files}")


@checks_keywords
def import_checkpoint(
    source: PathLike, output: PathLike, *, base: PathLike | None = None, **options: Unpack[LoadingOptions]
) -> Imported:
    """Turn a Kev or K2-Type checkpoint into a model of ours, with its prompt, its head and its temperature.

    Args:
        source: A folder or a Hub id.
        output: A new or empty folder. It gets whole weights, with any adapter merged.
        base: For Kev, a copy of the base to use in place of the one that `head.pt` names.
        options: `revision`, `trust_remote_code`, `dtype`, `attn_implementation` and `token`.

    >>> try:
    ...     processors.import_checkpoint("data", "imported")
    ... except FileNotFoundError as error:
    ...     print(error)
    data has neither head.pt (Kev) nor pointer_head.safetensors (K2-Type)
    """
    name = os.fspath(source)
    family, head_file = _family(name, Hub.of(options))
    if base and family != "Kev":
        raise ValueError(f"a {family} checkpoint has whole weights, so it takes no {setting('base')}")
    with staged_folder(output) as folder:
        if family == "Kev":
            parts = _kev(name, head_file, os.fspath(base) if base else None, Loading.of(options))
        else:
            parts = _k2_type(name, head_file, Loading.of(options))
        model = parts.model
        temperatures = dict.fromkeys(KINDS, parts.temperature)
        check_temperatures(temperatures)
        model.head = head = _pointer_head(parts.head, cast(Pointer, model.head).key.in_features, parts.head_size)
        model.config.pointer_size = head.key.out_features
        if broken := [
            key
            for key, tensor in model.state_dict().items()
            if tensor.is_floating_point() and not tensor.isfinite().all()
        ]:
            raise ValueError(f"{name} has weights that are not finite, in {broken[0]}")
        model.recorder = Recorder(Artifacts(Policy(temperatures), trained_on=TrainedOn(is_whole=False)))
        model.save_pretrained(folder)
        parts.processor.save_pretrained(folder)
    return Imported(family, os.fspath(output), model.verdict.path.name, parts.temperature)
