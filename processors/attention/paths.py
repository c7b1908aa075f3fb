"""An attention path is how the rule of who sees whom reaches a backbone. Each one says what it can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from .. import ragged
from ..encoding.rule import Structure
from ..traits import WINDOWED, layer_types, window_of
from . import tiles
from .masks import additive, as_boolean, block_mask, dense_mask
from .per_question import Layers, Piece, Placed, find_questions, put_together, run_per_question
from .recurrent import StateCache, worth_sharing

Reaches = dict[str, int | None]
Read = tuple[np.ndarray, torch.Tensor]  # which texts, and their hidden states end to end as [tokens, H]
_PACK_MULTIPLE = 16  # in training; 16-bit kernels are built anew for each length


def embedding_of(backbone: PreTrainedModel) -> torch.Tensor:
    """Return the backbone's embedding table.

    It has the backbone's dtype and device. A `DataParallel` replica has no `parameters()` to ask.
    """
    return backbone.get_input_embeddings().weight


def run_backbone(backbone: PreTrainedModel, every_layer: bool, **inputs: Any) -> Layers:
    if getattr(backbone.config, "use_cache", False):
        inputs["use_cache"] = False
    output = backbone(**inputs, **({"output_hidden_states": True} if every_layer else {}))
    layers = (*(output.hidden_states[:-1] if every_layer else ()), output[0])
    return tuple(layer.to(inputs["input_ids"].device) for layer in layers)  # a `device_map` spreads them


@dataclass(frozen=True)
class Path(ABC):
    """How one backbone is run.

    Attributes:
        two_way: The backbone is an encoder.
        offset: What the backbone calls its first position.
        inclusive_window: The config's window is the furthest distance seen, and not the first one unseen.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    implementation: ClassVar[str | None] = None  # the backbone's attention implementation, if it must be a certain one
    isolates_options: ClassVar[bool] = True
    follows_any_mask: ClassVar[bool] = False
    needs_static_shapes: ClassVar[bool] = False

    two_way: bool
    offset: int = 0
    inclusive_window: bool = False

    @abstractmethod
    def _run(
        self, backbone: PreTrainedModel, input_ids: torch.Tensor, structure: Structure[torch.Tensor], every_layer: bool
    ) -> Layers: ...

    def hidden_states(
        self,
        backbone: PreTrainedModel,
        input_ids: torch.Tensor,
        structure: Structure[torch.Tensor],
        given: torch.Tensor | None = None,
        every_layer: bool = False,
    ) -> Layers:
        """Run the backbone under the rule.

        A `given` 4D mask replaces the rule, though the backbone's windows still apply.
        """
        self.refuse_other_mask(structure, given)
        return self._run(backbone, input_ids, structure, every_layer)

    def refuse_other_mask(self, structure: Structure[torch.Tensor], given: torch.Tensor | None) -> None:
        if given is not None and not torch.equal(as_boolean(given), dense_mask(structure)):
            raise ValueError(f"this backbone runs on the {self.name} path, which cannot follow a mask of your own")

    def read_texts(
        self, backbone: PreTrainedModel, ids: np.ndarray, sizes: np.ndarray, budget: int | None
    ) -> Iterator[Read]:
        """Read texts that see only themselves, in packs of about `budget` tokens.

        Their tokens are end to end in `ids`.
        """
        offsets = ragged.offsets_of(sizes)
        breaks = np.flatnonzero(np.diff(offsets[:-1] // (budget or len(ids)))) + 1
        for members in np.split(np.arange(len(sizes)), breaks):
            tokens = ids[offsets[members[0]] : offsets[members[-1] + 1]]
            if len(members) == 1 and not backbone.training:
                alone = torch.from_numpy(tokens).to(embedding_of(backbone).device)[None]
                yield members, run_backbone(backbone, False, input_ids=alone)[-1][0]
                continue
            filler = -len(tokens) % _PACK_MULTIPLE if backbone.training else 0
            parts = np.append(sizes[members], [filler] * bool(filler)).astype(np.int64)
            index = np.arange(parts.sum())
            starts = np.repeat(ragged.offsets_of(parts)[:-1], parts)
            rule = [starts if self.two_way else index, starts + np.repeat(parts, parts) - 1, index, index - starts]
            packed, *structure = torch.from_numpy(np.stack([np.resize(tokens, len(index)), *rule]))[:, None]
            hidden = self._run_from_host(backbone, packed.to(embedding_of(backbone).device), Structure(*structure))
            yield members, hidden[0, : len(tokens)]

    def _run_from_host(
        self, backbone: PreTrainedModel, input_ids: torch.Tensor, structure: Structure[torch.Tensor]
    ) -> torch.Tensor:
        """Return the last hidden states, under a structure that is not on the device yet."""
        return self._run(backbone, input_ids, Structure(*(part.to(input_ids.device) for part in structure)), False)[-1]


class PackedPath(Path):
    """A path on which the backbone is called once, on the batch as it is."""

    @abstractmethod
    def _rule_inputs(self, backbone: PreTrainedModel, structure: Structure[torch.Tensor]) -> dict[str, Any]: ...

    def attention_inputs(
        self, backbone: PreTrainedModel, structure: Structure[torch.Tensor], given: torch.Tensor | None = None
    ) -> dict[str, Any]:
        """Return the backbone's keywords that carry the positions, and the rule or the `given` mask."""
        if given is not None and self.follows_any_mask:
            return self._mask_inputs(backbone, structure, as_boolean(given))
        self.refuse_other_mask(structure, given)
        return self._rule_inputs(backbone, structure)

    def _run(
        self, backbone: PreTrainedModel, input_ids: torch.Tensor, structure: Structure[torch.Tensor], every_layer: bool
    ) -> Layers:
        return self.hidden_states(backbone, input_ids, structure, None, every_layer)

    def hidden_states(
        self,
        backbone: PreTrainedModel,
        input_ids: torch.Tensor,
        structure: Structure[torch.Tensor],
        given: torch.Tensor | None = None,
        every_layer: bool = False,
    ) -> Layers:
        inputs = self.attention_inputs(backbone, structure, given)
        return run_backbone(backbone, every_layer, input_ids=input_ids, **inputs)

    def _reaches(self, config: PreTrainedConfig) -> Reaches:
        """Return the furthest distance that each type of layer sees."""
        window = window_of(config)
        reach = window and window - (not self.inclusive_window)
        return {kind: reach if kind == WINDOWED else None for kind in layer_types(config) or [WINDOWED]}

    def _inputs(self, structure: Structure[torch.Tensor], reaches: Reaches, masks: dict[Any, Any]) -> dict[str, Any]:
        """Return the backbone's positions and masks.

        `masks` has one mask for each distinct reach. A backbone with several takes them by layer type.
        """
        by_type = next(iter(masks.values())) if len(masks) == 1 else {kind: masks[reaches[kind]] for kind in reaches}
        return {"position_ids": structure.position + self.offset, "attention_mask": by_type}

    def _mask_inputs(
        self, backbone: PreTrainedModel, structure: Structure[torch.Tensor], allowed: torch.Tensor
    ) -> dict[str, Any]:
        reaches = self._reaches(backbone.config)
        masks = {}
        position = structure.position
        for reach in set(reaches.values()):
            near = True if reach is None else (position[:, None, :, None] - position[:, None, None]).abs() <= reach
            masks[reach] = additive(allowed & near, embedding_of(backbone).dtype)
        return self._inputs(structure, reaches, masks)


class Mask(PackedPath):
    name = "mask"
    description = "packs under a dense mask"
    follows_any_mask = True

    def _rule_inputs(self, backbone: PreTrainedModel, structure: Structure[torch.Tensor]) -> dict[str, Any]:
        return self._mask_inputs(backbone, structure, dense_mask(structure))


class Tiles(PackedPath):
    name = "tiles"
    description = "packs on structured sdpa"
    implementation = tiles.IMPLEMENTATION
    follows_any_mask = True

    def _rule_inputs(
        self, backbone: PreTrainedModel, structure: Structure[torch.Tensor], device: torch.device | None = None
    ) -> dict[str, Any]:
        reaches = self._reaches(backbone.config)
        dtype = embedding_of(backbone).dtype
        device = device or structure.position.device
        plans = tiles.make_plans(structure, self.two_way, {*reaches.values()}, dtype, device)
        by_layer = [reaches[kind] for kind in layer_types(backbone.config) or []] if len(plans) > 1 else list(plans)
        # Any 4D mask stops transformers from building an L×L one of its own.
        empty = torch.zeros(len(structure.position), 1, 1, 1, dtype=dtype, device=device)
        inputs = self._inputs(structure, reaches, dict.fromkeys(plans, empty))
        inputs["position_ids"] = inputs["position_ids"].to(device)
        return {**inputs, "jev_plans": [plans[reach] for reach in by_layer]}

    def _run_from_host(
        self, backbone: PreTrainedModel, input_ids: torch.Tensor, structure: Structure[torch.Tensor]
    ) -> torch.Tensor:
        inputs = self._rule_inputs(backbone, structure, input_ids.device)
        return run_backbone(backbone, False, input_ids=input_ids, **inputs)[-1]


class Flex(PackedPath):
    name = "flex"
    description = "packs on FlexAttention (probed with the dense mask of the same rule)"
    implementation = "flex_attention"
    needs_static_shapes = True

    def _rule_inputs(self, backbone: PreTrainedModel, structure: Structure[torch.Tensor]) -> dict[str, Any]:
        reaches = self._reaches(backbone.config)
        masks = {reach: block_mask(structure, reach) for reach in dict.fromkeys(reaches.values())}
        return self._inputs(structure, reaches, masks)


def is_sharded(backbone: PreTrainedModel) -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return any(hasattr(module, "unshard") for module in backbone.modules())


class PerQuestion(Path):
    name = "rows"
    description = "each question on its own, behind a copy of the state"
    isolates_options = False

    def _pieces(
        self,
        backbone: PreTrainedModel,
        input_ids: torch.Tensor,
        structure: Structure[torch.Tensor],
        every_layer: bool,
        questions: list[Placed],
    ) -> Iterator[Piece]:
        def run(ids: torch.Tensor, mask: torch.Tensor) -> Layers:
            mask = additive(mask, embedding_of(backbone).dtype) if self.two_way else mask
            return run_backbone(backbone, every_layer, input_ids=ids, attention_mask=mask)

        recompute = backbone.training and torch.is_grad_enabled()
        return run_per_question(run, input_ids, structure, questions, self.two_way, recompute, is_sharded(backbone))

    def _run(
        self, backbone: PreTrainedModel, input_ids: torch.Tensor, structure: Structure[torch.Tensor], every_layer: bool
    ) -> Layers:
        return put_together(
            self._pieces(backbone, input_ids, structure, every_layer, find_questions(structure)), input_ids
        )


@dataclass(frozen=True)
class SharedCache(PerQuestion):
    """A record with little to share, or any on a sharded backbone, runs as on `rows`. `always` is for the probe."""

    name: ClassVar[str] = "shared"
    description: ClassVar[str] = "each state once, and its questions from a copy of its recurrent cache"

    always: bool = False

    def _pieces(
        self,
        backbone: PreTrainedModel,
        input_ids: torch.Tensor,
        structure: Structure[torch.Tensor],
        every_layer: bool,
        questions: list[Placed],
    ) -> Iterator[Piece]:
        shared, alone = (questions, []) if self.always else worth_sharing(questions, input_ids.device)
        if is_sharded(backbone):
            shared = []
            alone = questions
        recompute = backbone.training and torch.is_grad_enabled()
        yield from StateCache(backbone, input_ids, every_layer, recompute).pieces(shared)
        if alone or not shared:
            yield from super()._pieces(backbone, input_ids, structure, every_layer, alone)


class Padded(PerQuestion):
    name = "padded"
    description = "texts of like length in padded batches, under the backbone's own mask"
    isolates_options = True

    def read_texts(
        self, backbone: PreTrainedModel, ids: np.ndarray, sizes: np.ndarray, budget: int | None
    ) -> Iterator[Read]:
        order = np.argsort(-sizes, kind="stable")
        starts = ragged.offsets_of(sizes)
        while len(order):
            width = int(sizes[order[0]])
            count = len(order)
            if budget is not None:  # a call costs about as much as 128 tokens of padding
                padding = np.cumsum(width - sizes[order])
                count = max(1, min(budget // width, int(np.searchsorted(padding, 128, "right"))))
            members = order[:count]
            order = order[count:]
            real = np.arange(width) < sizes[members, None]
            padded = np.full(real.shape, getattr(backbone.config, "pad_token_id", None) or 0)
            padded[real] = ids[ragged.ranges(starts[members], sizes[members])]
            tokens, mask = torch.from_numpy(np.stack([padded, real])).to(embedding_of(backbone).device)
            hidden = run_backbone(backbone, False, input_ids=tokens, attention_mask=mask)[-1].flatten(0, 1)
            yield members, hidden.index_select(0, torch.from_numpy(np.flatnonzero(real)).to(hidden.device))
