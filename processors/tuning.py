"""Ways to train a model other than in full: LoRA through PEFT, and fitting a head alone.

An adapter holds the head and the markers' embeddings too, since both are new.
"""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from jev_dataset.records.record import Split

from .artifacts.folder import Artifacts
from .attention.probe import in_eval_mode
from .backbones import check_config, find_file
from .collator import Batch, EncodedRow, JevCollator
from .model import PackedDecisionModel
from .modeling.loading import freeze_pooler, share_weights_like
from .modeling.readout import HeadFit
from .modeling.recording import Recorder
from .options import Loading
from .processor import JevProcessor

if TYPE_CHECKING:
    from peft import PeftModel

# PEFT refuses these inside a Mamba mixer, whose kernels read the weights without calling the layer.
_READ_DIRECTLY = ("out_proj", "dt_proj")
_HEAD = "base_model.model.head."


def _save_adapter(adapted: "PeftModel", save_directory: str, *args: object, **options: object) -> None:
    """Save an adapter.

    Left to itself PEFT stores the whole embedding table whenever it was resized; the markers' rows are enough.
    """
    type(adapted).save_pretrained(adapted, save_directory, *args, **{"save_embedding_layers": False, **options})
    share_weights_like(save_directory, "adapter_config.json")
    if options.get("is_main_process", True):
        adapted.recorder.artifacts.save(save_directory)


def _push_adapter(adapted: "PeftModel", *args: object, **options: object) -> str:
    with adapted.recorder.publishing():
        return type(adapted).push_to_hub(adapted, *args, **options)


def add_lora(
    model: PackedDecisionModel, processor: JevProcessor, rank: int, revision: str | None = None, **options: Any
) -> "PeftModel":
    """Return the model with LoRA on the backbone's linear layers. `options` go to `peft.LoraConfig`.

    The adapter names the Hub commit that the model was loaded from, or else `revision`.

    >>> processor = processors.JevProcessor.from_backbone(backbone)
    >>> model = processors.add_lora(processors.PackedDecisionModel.from_backbone(backbone, processor), processor, 2)
    >>> model.peft_config["default"].r
    2
    """
    from peft import LoraConfig, get_peft_model

    if rank < 1:
        raise ValueError(f"the LoRA rank must be positive, not {rank}")
    targets = {}
    embedding = None
    for parent_name, parent in model.backbone.named_modules(prefix="backbone"):
        for name, module in parent.named_children():
            unused = "pooler" in f"{parent_name}.{name}" or (hasattr(parent, "A_log") and name in _READ_DIRECTLY)
            unused = unused or module is model.backbone.get_output_embeddings()
            routes = "Router" in type(module).__name__  # it subclasses Linear, but returns more than a tensor
            if isinstance(module, torch.nn.Linear | Conv1D) and not unused and not routes:
                targets[f"{parent_name}.{name}"] = module
            if module is model.get_input_embeddings():
                embedding = f"{parent_name}.{name}"
    defaults = {
        "lora_alpha": 2 * rank,
        "target_modules": list(targets),
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in targets.values()),
        "modules_to_save": ["head"],
        "trainable_token_indices": {embedding: list(processor.markers)} if processor.layout.reads_markers else None,
    }
    if os.path.isdir(model.name_or_path):
        model.name_or_path = model.config.name_or_path = os.path.abspath(model.name_or_path)
    adapted = get_peft_model(model, LoraConfig(r=rank, **{**defaults, **options}), revision=model.revision or revision)
    # A partial, unlike a closure, follows the model through a deep copy.
    adapted.save_pretrained = functools.partial(_save_adapter, adapted)
    adapted.push_to_hub = functools.partial(_push_adapter, adapted)
    return adapted


def load_model(name: str | os.PathLike[str], processor: JevProcessor, loading: Loading) -> PackedDecisionModel:
    """Load a saved model, or a saved adapter merged into its base."""
    described = find_file(name, "adapter_config.json", loading.hub)
    if described is None:
        return PackedDecisionModel.from_pretrained(name, **loading.keywords())
    from peft import PeftModel

    weights = find_file(name, "adapter_model.safetensors", loading.hub)
    if weights is None:
        raise FileNotFoundError(f"{name} has no adapter_model.safetensors")
    adapter = json.loads(Path(described).read_bytes())
    base = adapter["base_model_name_or_path"]
    of_base = loading.at(adapter.get("revision"))
    if check_config(base, of_base.hub) == PackedDecisionModel.config_class.model_type:
        model = load_model(base, processor, of_base)
    else:
        model = PackedDecisionModel.from_backbone(base, processor, **of_base.keywords())
    with safe_open(weights, "pt") as file:
        names = [name for name in file.keys() if name.startswith(_HEAD)]  # noqa: SIM118  (it is no mapping)
        model.head.make_room(model.config, {name.removeprefix(_HEAD): file.get_tensor(name) for name in names})
    merged = PeftModel.from_pretrained(model, os.path.dirname(weights)).merge_and_unload()
    merged.recorder = Recorder(Artifacts.read(name, loading.hub))
    vars(merged).pop("peft_config", None)
    freeze_pooler(merged.requires_grad_().backbone)
    return merged.eval()


class RecordingCollator(JevCollator):
    """Tells a model of each batch, for a fit that does not go through its `forward`."""

    def __init__(self, model: PackedDecisionModel, processor: JevProcessor, teacher_mix: float | None) -> None:
        super().__init__(processor, teacher_mix=teacher_mix)
        self._recorder = model.recorder

    def __call__(self, rows: Sequence[EncodedRow]) -> Batch:
        batch = super().__call__(rows)
        self._recorder.add(batch["state_digests"].unique())
        return batch


def fit_head(
    model: PackedDecisionModel, processor: JevProcessor, encoded: Split, teacher_mix: float | None = None
) -> HeadFit:
    """Give the head learnt weights for each option that repeats, while the backbone stays as it is.

    It takes at most one forward pass over the states. Call it before `add_lora` and `Trainer`, which then fine-tunes
    them. Weights that the model already has are kept, or are the start for the new fit.

    Args:
        encoded: A split from `processor.encode_dataset`. Only its first 50,000 sequences are read, so shuffle it.
        teacher_mix: As for `JevCollator`.

    >>> processor = processors.JevProcessor.from_backbone(backbone, option_layout="bi-encoder")
    >>> model = processors.PackedDecisionModel.from_backbone(backbone, processor)
    >>> processors.fit_head(model, processor, processor.encode_dataset(jev_dataset.load("data"))["train"])
    HeadFit(sequences=48, pairs=9, covered=1.0)
    """
    if hasattr(model, "peft_config"):
        raise ValueError("fit_head takes a model with no adapter yet")
    with in_eval_mode(model):
        fit = model.head.fit(model, RecordingCollator(model, processor, teacher_mix), encoded)
    model.recorder.add_questions(encoded)
    if fit.pairs:
        model.recorder.note_update()
    return fit
