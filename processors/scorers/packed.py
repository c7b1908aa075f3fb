"""Scores records with the packing, the attention and the tokens that training used."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from jev_dataset.records.values import Json

from .. import ragged
from ..artifacts.folder import Artifacts, Files
from ..batching import options as option_orders
from ..batching.bins import fill_bins
from ..collator import JevCollator
from ..encoding.keeping import records_of
from ..model import PackedDecisionModel
from ..packing import as_one_pack, join_sequences, shown_lengths
from ..policy.policy import Policy
from ..processor import JevProcessor
from .base import Logits, Scorer, unscored
from .modes import answering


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
