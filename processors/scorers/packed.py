"""Loads a torch model, and scores records with the packing, the attention and the tokens that training used."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike
from jev_dataset.records.values import Json

from .. import methods, ragged
from ..artifacts.folder import Artifacts, Files
from ..artifacts.policy import Policy
from ..backbones import Kind, refuse_foreign
from ..collator import JevCollator
from ..encoding import batching as option_orders
from ..encoding.stats import records_of
from ..model import PackedDecisionModel
from ..modeling.recording import Recorder
from ..options import ModelArguments
from ..packing import as_one_pack, fill_bins, join_sequences, shown_lengths
from ..processor import JevProcessor
from ..tuning import load_model
from .base import Logits, Scorer, own_layout, unscored

_lock = threading.Lock()
_users: Counter[int] = Counter()
_were_training: set[int] = set()
_AUTOCAST = {None: None, "bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def answering(model: PackedDecisionModel) -> Iterator[None]:
    key = id(model)
    with _lock:
        _users[key] += 1
        if model.training or model.backbone.training:
            _were_training.add(key)
            model.eval()
    try:
        dtype = model.autocast_dtype
        with torch.no_grad(), torch.autocast(model.device.type, dtype) if dtype else nullcontext():
            yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                if key in _were_training:
                    _were_training.remove(key)
                    model.train()


class _Reversing(JevCollator):
    def _order(self, counts: np.ndarray, kinds: np.ndarray, targets: np.ndarray, entropy: list[int]) -> np.ndarray:
        return option_orders.reversed_order(counts, self.processor.layout.reorders(kinds))


class PackedScorer(Scorer):
    def __init__(self, model: PackedDecisionModel, processor: JevProcessor, budget: int | None) -> None:
        model.check_processor(processor)
        self.model = model
        self.processor = processor
        self.budget = budget
        self.place = model.name_or_path or "jev_packed"
        self.can_explain = processor.method.explains
        self.poor_advice = processor.layout.poor_advice
        self.bias_shares = processor.layout.bias_shares

    @property
    def artifacts(self) -> Artifacts:
        return self.model.recorder.artifacts

    @property
    def updates(self) -> int:
        return self.model.recorder.updates

    def fingerprint(self) -> Json:
        tensors = self.model.state_dict().values()
        sample = [tensor.flatten()[:: 1 + tensor.numel() // 64].float().tolist() for tensor in tensors]
        return [sample, vars(self.processor.settings), self.processor.prompt_settings()]

    def with_budget(self, budget: int) -> Scorer:
        return type(self)(self.model, self.processor, budget)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def policy_files(self, folder: Path, policy: Policy) -> Files:
        is_adapter = (folder / "adapter_config.json").exists()
        return {} if is_adapter else self.model.head.policy_files(self.model.config, policy)

    def interruptible(self, check: Callable[[], None]) -> ExitStack:
        hooks = ExitStack()
        for module in self.model.backbone.modules():
            for layer in module if isinstance(module, torch.nn.ModuleList) else ():
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: check()))
        return hooks

    def encode(self, table: pa.Table, first_record: int) -> tuple[pa.Table, Logits]:
        """Return a table's sequences, and all that is known of it before the model runs."""
        assembly = self.processor.assemble(table)
        sequences = assembly.table(self.processor.features, first_record)
        return sequences, unscored(assembly, sequences)

    def _run(self, sequences: pa.Table, result: Logits, reverse: bool) -> Logits:
        device = self.model.device
        static = self.model.verdict.path.needs_static_shapes
        budget = self.budget or self.model.default_budget
        collator = (_Reversing if reverse else JevCollator)(self.processor, pad_to_multiple_of=budget if static else 1)
        counts = ragged.lengths_of(sequences["gold"])
        starts = ragged.offsets_of(counts)
        scored = np.flatnonzero(result.scored)
        bins = fill_bins(shown_lengths(sequences, self.processor).tolist(), budget)
        packed = join_sequences(sequences, bins)
        records = records_of(sequences)
        vectors = dict[int, np.ndarray]()
        for index, members in enumerate(bins):
            batch = collator([as_one_pack(packed.slice(index, 1))])
            del batch["labels"], batch["targets"]
            output = self.model(
                **{name: values.to(device) for name, values in batch.items()}, output_state_vectors=True
            )
            logits = output.logits.cpu()
            if output.state_vectors is not None:
                vectors.update(zip(records[members].tolist(), output.state_vectors.cpu().numpy()))
            shown = batch["option_index"] >= 0
            places = scored[ragged.ranges(starts[members], counts[members])]
            result.values[places[batch["option_index"][shown].numpy()]] = logits[shown].numpy()
        return result._replace(vectors=np.stack([vectors[record] for record in sorted(vectors)]) if vectors else None)

    def score(self, table: pa.Table, first_record: int = 0, reverse: bool = False) -> Logits:
        with answering(self.model):
            return self._run(*self.encode(table, first_record), reverse)


def device_of(device: str | None) -> torch.device:
    try:
        accelerator = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        if accelerator == "cuda" and device in (None, "cuda") and "LOCAL_RANK" in os.environ:
            device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"  # as a launcher assigns it
        return torch.empty(0, device=device or accelerator).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from None


def _untrained_layout(name: str, kind: Kind, model_args: ModelArguments) -> str:
    if layout := own_layout(name, kind, model_args):
        return layout
    refuse_foreign(name, model_args.hub)
    advice = f"to ask a language model as it is, give {setting('option_layout', methods.language_layouts()[0])}"
    raise FileNotFoundError(f"{name} has no {JevProcessor.file_name}, so it is not a decision model; {advice}")


def load_scorer(name: PathLike, kind: Kind, model_args: ModelArguments) -> Scorer:
    """Load a trained model or an untrained backbone onto its device."""
    device = device_of(model_args.device)
    if model_args.autocast not in _AUTOCAST:
        raise ValueError(f"{setting('autocast')} must be bfloat16 or float16, not {model_args.autocast!r}")
    hub = model_args.hub.keywords()
    layout = model_args.encoding.get("option_layout")
    if kind in (Kind.SENTENCE_ENCODER, Kind.LANGUAGE_MODEL):
        layout = layout or _untrained_layout(os.fspath(name), kind, model_args)
        settings = methods.method_of(layout).layout_class(layout).untrained_settings(os.fspath(name), model_args.hub)
        processor = JevProcessor.from_backbone(name, **hub, **settings, **model_args.with_layout(layout).encoding)
        if not processor.layout.zero_shot:
            raise ValueError(f"the {layout} layout has a new head, so it must be trained before it can answer")
        model = PackedDecisionModel.from_backbone(name, processor, **model_args.loading.keywords())
        if temperatures := processor.layout.untrained_temperatures:
            model.recorder = Recorder(Artifacts(Policy(dict(temperatures))))
        warn(f"{name} is untrained, so it answers zero-shot: {processor.layout.zero_shot}.")
    else:
        processor = JevProcessor.from_pretrained(name, **hub, **model_args.with_layout(None).encoding)
        if layout not in (None, processor.option_layout):
            raise ValueError(f"{name} was trained in the {processor.option_layout} layout, and a model keeps that")
        model = load_model(name, processor, model_args.loading)
    model.name_or_path = os.fspath(name)
    model.autocast_dtype = _AUTOCAST[model_args.autocast]
    if model_args.loading.weights.get("device_map") is None:
        model.to(device)
    return processor.method.scorer_class()(model, processor, model_args.token_budget)
