"""`PackedDecisionModel`: a backbone that reads each state once, and a head that answers its questions."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from transformers import AutoConfig, AutoModel, PreTrainedModel
from transformers.modeling_utils import remove_tied_weights_from_state_dict, revert_weight_conversion

from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike

from . import methods, traits
from .artifacts.folder import Artifacts, write_files
from .attention.masks import structure_of
from .attention.paths import embedding_of, is_sharded
from .attention.probe import Verdict
from .backbones import UnsupportedBackbone, check_config, commit_of
from .encoding.spans import IGNORE
from .modeling.configuration import PackedDecisionConfig, check_saved
from .modeling.loading import (
    empty_backbone,
    freeze_pooler,
    load_backbone,
    refuse_missing,
    refuse_rounded_keys,
    resolve_remote_config,
    share_weights_like,
    unmap,
)
from .modeling.output import (
    AS_CALLBACK,
    CHANGED_BATCH,
    DecisionOutput,
    WithoutLabels,
    answers_of,
    number_of,
    state_vectors,
    summed_loss,
)
from .modeling.readout import Batch, Readout, Scores
from .modeling.recording import Recorder, check_engine, data_parallel_refused
from .options import Hub, Loading
from .processor import JevProcessor

_CPU_TOKENS = 1024
_DEVICE_TOKENS = 16384
# Trainer and PEFT read these from the outermost model, to learn that it must not be moved or that it is quantized.
_PLACEMENT = ("hf_device_map", "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")
# Left in a folder by an earlier model, these would make it load as that kind of model.
_OF_OTHER_KINDS = ("adapter_config.json", "adapter_model.safetensors", "decision.json")


def _as_in_memory(backbone: PreTrainedModel, stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rename and fuse a checkpoint's weights as `from_pretrained` does. Any that it does not know stay."""
    present = revert_weight_conversion(backbone, remove_tied_weights_from_state_dict(backbone.state_dict(), backbone))
    if stored.keys() <= present.keys():
        stored = present | stored  # one shard may hold only some of the experts that make a tensor
    options = {"dtype": backbone.dtype, "attn_implementation": "eager", "output_loading_info": True}
    loaded, report = type(backbone).from_pretrained(None, config=backbone.config, state_dict=stored, **options)
    known = {name: tensor for name, tensor in loaded.state_dict().items() if name not in report["missing_keys"]}
    return known | {name: stored[name] for name in stored.keys() & report["unexpected_keys"]}


def _cannot_isolate(backbone: PreTrainedModel) -> UnsupportedBackbone:
    others = methods.layouts_where(lambda method, layout: not method.layout_class(layout).isolates_options)
    cause = f"{backbone.config.model_type} runs each question on its own, so it cannot isolate options"
    return UnsupportedBackbone(f"{cause}; set {setting('option_layout')} to {others}")


def _note_other_weights(model: "PackedDecisionModel", _: object) -> None:
    model.recorder.note_other_weights()


class PackedDecisionModel(PreTrainedModel):
    """Gives every question the answer that it would get if asked alone, or refuses the backbone.

    >>> processor = processors.JevProcessor.from_backbone(backbone)
    >>> model = processors.PackedDecisionModel.from_backbone(backbone, processor)
    >>> batch = processors.JevCollator(processor)(list(processor.encode_dataset(jev_dataset.load(records))["train"]))
    >>> model(**batch).logits.shape == batch["input_ids"].shape
    True
    """

    config_class = PackedDecisionConfig
    base_model_prefix = "backbone"
    _no_split_modules: set[str] | None
    accepts_loss_kwargs = True
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: PackedDecisionConfig, backbone: PreTrainedModel | None = None) -> None:
        readout = methods.method_named(config.readout).readout_class()
        asked = config._attn_implementation
        if backbone is not None:
            config.text_config = None  # or transformers would reset the backbone's attention implementation
        super().__init__(config)
        if backbone is None:
            backbone = empty_backbone(config, asked, readout.auto_class)
        freeze_pooler(backbone)
        config.text_config = backbone.config
        self.backbone = backbone
        text = backbone.config.get_text_config()
        hidden_size = getattr(text, "word_embed_proj_dim", None) or text.hidden_size
        self.head: Readout = readout(config, hidden_size)
        self._known_inputs = {name for method in methods.METHODS for name in method.readout_class().inputs}
        self.max_positions = traits.position_limit(text, traits.position_offset(backbone))
        self._verdict: Verdict | None = None
        self._unlabelled_batches: int | None = 0
        self.autocast_dtype: torch.dtype | None = None  # what a `Predictor` multiplies in
        self.revision: str | None = None  # the Hub commit that the weights came from
        for name in _PLACEMENT:
            if hasattr(backbone, name):
                setattr(self, name, getattr(backbone, name))
        floats = (name for name, tensor in self.head.state_dict().items() if tensor.is_floating_point())
        self._keep_in_fp32_modules_strict = [f"head.{name}" for name in floats]  # it would cast integers too
        self.recorder = Recorder(Artifacts())
        self.register_load_state_dict_post_hook(_note_other_weights)
        self.post_init()
        # accelerate shards the word embeddings by themselves, and fails if it has sharded the module around them.
        self._no_split_modules = {name for name in self._no_split_modules or () if not name.endswith("Embeddings")}

    @property
    def default_budget(self) -> int:
        """Return the tokens that suit one forward pass on the model's device."""
        return _CPU_TOKENS if embedding_of(self.backbone).device.type == "cpu" else _DEVICE_TOKENS

    @property
    def verdict(self) -> Verdict:
        """Return the path that this backbone runs on, and the errors that the probe measured."""
        if self._verdict is None:
            self._verdict = self.head.probe(self.backbone)
        return self._verdict

    def set_attn_implementation(self, attn_implementation: str, *args: object, **kwargs: object) -> None:
        self.backbone.set_attn_implementation(attn_implementation, *args, **kwargs)
        self._verdict = self.head.probe(self.backbone)

    def get_input_embeddings(self) -> torch.nn.Embedding:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> torch.nn.Module | None:
        return self.backbone.get_output_embeddings()

    @property
    def use_kernels(self) -> bool:
        return getattr(self.backbone, "use_kernels", False)

    @use_kernels.setter
    def use_kernels(self, value: bool) -> None:
        if value != self.use_kernels:
            self.backbone.use_kernels = value
            self._verdict = self.head.probe(self.backbone)

    def to(self, *args: Any, **kwargs: Any) -> "PackedDecisionModel":
        """Move the model. Another kind of device may run other kernels, so the backbone is probed there again."""
        before = self.device.type
        super().to(*args, **kwargs)
        if self.device.type not in (before, "meta") and before != "meta":
            self._verdict = self.head.probe(self.backbone)
        return self

    @classmethod
    def from_backbone(
        cls, backbone: PathLike | PreTrainedModel, processor: JevProcessor, **options: Any
    ) -> "PackedDecisionModel":
        """Make a new decision model, with the readout that goes with the processor's layout.

        Args:
            backbone: A name or a folder, or a model that is then used in place. That must come from `AutoModel`, or
                from the auto class that has its head where the backbone's own head answers.
            options: For the backbone's `from_pretrained`, such as `revision`, `trust_remote_code`,
                `attn_implementation` and `dtype`. Weights are fp32 unless `dtype` says otherwise.
        """
        is_named = isinstance(backbone, str | os.PathLike)
        name = os.fspath(backbone) if isinstance(backbone, str | os.PathLike) else backbone.name_or_path
        readout = processor.method.readout_class()
        loading = Loading.of_all(options)
        backbone, remote_code = load_backbone(backbone, readout.auto_class, loading)
        verdict = readout.probe(backbone)
        if processor.layout.isolates_options and not verdict.path.isolates_options:
            raise _cannot_isolate(backbone)
        processor.two_way = verdict.path.two_way
        settings = readout.prepare(backbone, processor, name, loading.hub)
        model = cls._around(
            backbone, PackedDecisionConfig(remote_code=remote_code, readout=processor.method.name, **settings)
        )
        model.head.initialize(backbone.eval(), processor, name, loading.hub)
        model.head.to(backbone.device)
        model.recorder = Recorder(Artifacts().with_temperatures(readout.temperatures(name, loading.hub)))
        model._verdict = verdict
        model.revision = commit_of(name, loading.hub) if name and is_named else None
        model.name_or_path = model.config.name_or_path = name
        return model.eval()

    @classmethod
    def _around(cls, backbone: PreTrainedModel, config: PackedDecisionConfig) -> "PackedDecisionModel":
        """Make a model around a backbone whose weights are loaded, so that transformers leaves them as they are."""
        for module in backbone.modules():
            module._is_hf_initialized = True
        return cls(config, backbone)

    @classmethod
    def _from_plain(cls, name: PathLike, loading: Loading) -> "PackedDecisionModel | None":
        """Load a model that was saved as its backbone alone, or return None if `name` is no such model."""
        if check_config(name, loading.hub) == cls.config_class.model_type:
            return None
        for method in methods.METHODS:
            readout = method.readout_class()
            settings = readout.plain_settings(name, loading.hub)
            if settings is not None:
                backbone, remote_code = load_backbone(name, readout.auto_class, loading)
                config = PackedDecisionConfig(remote_code=remote_code, readout=method.name, **settings)
                model = cls._around(backbone, config)
                model.name_or_path = os.fspath(name)
                return model.eval()
        return None

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
        """Load a model as transformers does. The backbone is probed again, since the libraries may have changed."""
        hub = Hub.of(options)
        model = cls._from_plain(name, Loading.of_all(options))
        report = None
        if model is None:
            resolve_remote_config(name, options)
            check_saved(name, hub)
            fixed = {"use_safetensors": True, "output_loading_info": True}
            model, report = super().from_pretrained(name, *args, **options | fixed)
            refuse_missing(name, report["missing_keys"])
            if options.get("device_map") is not None:  # the head is given the backbone, which its hook would move
                remove_hook_from_module(model)
                remove_hook_from_module(model.head, recurse=True).to(model.backbone.device)
            refuse_rounded_keys(name, model.head)
        if os.path.isdir(name):
            unmap(model)
        freeze_pooler(model.backbone)
        model.revision = commit_of(name, hub)
        model.recorder = Recorder(Artifacts.read(name, hub).with_temperatures(model.head.temperatures(name, hub)))
        model._verdict = model.head.probe(model.backbone)
        return (model, report) if options.get("output_loading_info") else model

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor], *args: object, **options: object) -> Any:
        """Load weights, by their names in memory or as a checkpoint stores them.

        `Trainer` hands over a checkpoint's tensors as they are, and passes over those with other names. A plain model's
        checkpoint is its backbone's, as transformers saves that.
        """
        names = self.state_dict().keys()
        if self.head.saves_plain and names.isdisjoint(state_dict):
            state_dict = {f"backbone.{name}": state_dict[name] for name in state_dict}
        elif names >= state_dict.keys():
            return super().load_state_dict(state_dict, *args, **options)
        stored = {
            name.removeprefix("backbone."): state_dict[name] for name in state_dict if name.startswith("backbone.")
        }
        state_dict = {name: state_dict[name] for name in state_dict if not name.startswith("backbone.")}
        state_dict |= {f"backbone.{name}": tensor for name, tensor in _as_in_memory(self.backbone, stored).items()}
        return super().load_state_dict(state_dict, *args, **options)

    def check_processor(self, processor: JevProcessor) -> None:
        if processor.method.name != self.config.readout:
            layouts = " or ".join(methods.method_named(self.config.readout).layouts)
            layout = setting("option_layout", processor.option_layout)
            raise ValueError(
                f"this model is a {layouts} model, so it cannot take {layout}; a model keeps its kind of head"
            )
        if processor.embeddings_needed > len(self.get_input_embeddings().weight):
            raise ValueError("this processor has tokens that the model lacks; use the one that it was trained with")

    def _check_labels(self, labels: torch.Tensor) -> None:
        """Warn if no question has had a label.

        Looking at the labels waits for the device, so it stops at the first one.
        """
        if torch.compiler.is_compiling() or labels.is_meta:
            return
        self._unlabelled_batches = None if (labels != IGNORE).any() else (self._unlabelled_batches or 0) + 1
        if self._unlabelled_batches in (1, 100):
            warn(
                "No question so far has a label, so the loss is 0 and nothing is learnt. `jev_dataset.validate` names "
                "fields that may hold the labels. To learn from a teacher, give the collator a `teacher_mix`."
            )

    def _note_training(
        self, labels: torch.Tensor | None, states: torch.Tensor | None, asked: torch.Tensor | None
    ) -> None:
        if labels is not None and self._unlabelled_batches is not None:
            self._check_labels(labels)
        if torch.is_grad_enabled():
            if not torch.compiler.is_compiling() and not self.recorder.updates:
                check_engine()
            self.recorder.add_training_batch(states, asked)

    def save_pretrained(self, directory: PathLike, *args: object, **options: Any) -> None:
        """Save the weights, and the files that hold for them.

        A plain model's weights are named as other programs expect. Any other keeps the names that it has in memory.
        """
        if self.head.saves_plain:
            weights = options.pop("state_dict", None) or {}
            options["state_dict"] = {name.removeprefix("backbone."): weights[name] for name in weights} or None
            self.backbone.save_pretrained(directory, *args, **options | {"save_original_format": True})
        else:
            super().save_pretrained(directory, *args, **{"save_original_format": False, **options})
        share_weights_like(directory, "config.json")
        artifacts = self.recorder.artifacts
        files = {**artifacts.files(), **self.head.policy_files(self.config, artifacts.policy)}
        write_files(directory, {**dict.fromkeys(_OF_OTHER_KINDS), **files})

    def push_to_hub(self, *args: object, **options: object) -> str:
        """Push the model as for any transformers model. The record of the training states is not sent."""
        with self.recorder.publishing():
            return super().push_to_hub(*args, **options)

    def _check_positions(self, position_ids: torch.Tensor) -> None:
        if self.max_positions is None or position_ids.shape[1] <= self.max_positions:
            return
        message = f"a question passes the backbone's {self.max_positions} positions; set the processor's max_positions"
        fits = position_ids.max() < self.max_positions
        if position_ids.device.type not in ("cpu", "mps") or torch.compiler.is_compiling():
            torch._assert_async(fits, message)
        elif not fits:
            raise ValueError(message)

    def _scores(self, batch: Mapping[str, torch.Tensor], every_layer: bool) -> Scores:
        path = self.verdict.path
        rule = {name: batch[name] for name in ("part_start", "last_viewer", "decide_index", "position_ids")}
        self._check_positions(batch["position_ids"])
        if self._known_inputs & batch.keys() != set(self.head.inputs):
            raise ValueError(f"this batch is not for the {self.config.readout} readout; use the model's own processor")
        stands_apart = (batch["option_index"] >= 0) & (batch["last_viewer"] != batch["decide_index"])
        if not path.isolates_options and stands_apart.any():
            raise _cannot_isolate(self.backbone)
        budget = None if is_sharded(self) else self.default_budget  # every rank makes as many calls
        structure = structure_of(**rule, two_way=path.two_way)
        return self.head(self.backbone, path, Batch(batch, structure, batch.get("attention_mask"), every_layer, budget))

    def forward(
        self,
        input_ids: torch.Tensor,
        *,
        labels: torch.Tensor | None = None,
        num_items_in_batch: torch.Tensor | int | None = None,
        output_hidden_states: bool | None = None,
        question_types: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
        state_digests: torch.Tensor | None = None,
        asked: torch.Tensor | None = None,
        source: torch.Tensor | None = None,
        gold: object = None,
        teacher: object = None,
        **inputs: Any,
    ) -> DecisionOutput:
        """Score the options in a batch from `JevCollator`, which describes its tensors.

        `Trainer` keeps only the columns that are named here, so `gold` and `teacher` are named for the collator's sake.
        `inputs` are the other tensors, and may have a 4D `attention_mask`: boolean, ones and zeros, or additive.
        """
        if getattr(self, "_is_replica", False):
            raise data_parallel_refused(torch.cuda.device_count(), "your_script.py")
        if "mask" in inputs:
            raise TypeError("the mask goes in `attention_mask`")
        if inputs.get("output_attentions"):
            raise ValueError("output_attentions is not supported, since most attention paths never form the weights")
        inputs |= {"input_ids": input_ids, "question_types": question_types, "weights": weights, "source": source}
        batch = {name: tensor for name, tensor in inputs.items() if isinstance(tensor, torch.Tensor)}
        is_in_trainer = num_items_in_batch is not None
        if self.training and torch.is_grad_enabled() and "held_back" in batch and not self.recorder.is_followed:
            raise ValueError(f"the collator follows another Trainer, so it would not shuffle or mix; {AS_CALLBACK}")
        if self.training and "targets" in batch:
            self._note_training(labels, state_digests, asked)
        elif is_in_trainer and not torch.is_grad_enabled() and "augmented" in batch and batch["augmented"].any():
            raise ValueError(CHANGED_BATCH)
        every_layer = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        scores = self._scores(batch, every_layer)
        output = {name: batch.get(name) for name in ("targets", "question_types", "weights", "option_index")}
        output["logits"] = scores.logits
        output["option_question"] = batch["decide_index"].masked_fill(batch["option_index"] < 0, IGNORE)
        if labels is not None and "targets" in batch:
            count = (labels != IGNORE).sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
            output["loss"] = summed_loss(scores.logits, labels, batch) / count.clamp(min=1)
        if inputs.get("output_state_vectors") and scores.hidden_states:
            output["state_vectors"] = state_vectors(
                scores.hidden_states[-1], batch["position_ids"], batch["part_start"]
            )
        answers = None
        if not self.training and "targets" in batch and not input_ids.is_meta:
            answers = answers_of({**batch, **output}, number_of(self))
        may_be_smoothed = labels is None and is_in_trainer and self.training and not self.recorder.is_followed
        kind = WithoutLabels if may_be_smoothed else DecisionOutput
        return kind(**output, hidden_states=scores.hidden_states if every_layer else None, answers=answers)


AutoConfig.register(PackedDecisionConfig.model_type, PackedDecisionConfig, exist_ok=True)
AutoModel.register(PackedDecisionConfig, PackedDecisionModel, exist_ok=True)
