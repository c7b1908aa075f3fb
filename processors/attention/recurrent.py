"""The rule for hybrids: a state is read once into a cache, and each question goes on from its own copy of that.

States are padded on the left. Padding on the right would decay the recurrent state and fill the convolution's window.
"""

import copy
import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..ragged import in_groups
from .per_question import CHUNK_TOKENS, Layers, Piece, Placed, call_cost

_CACHE_SHARE = 8  # a copied cache weighs an eighth of its state's tokens
_RECURRENT_TOKENS = 64  # and so many tokens more


class _Assigning:
    """For a cache's linear-attention layer. The stock one writes in place, which autograd cannot go back through."""

    conv_states: dict[int, torch.Tensor]
    recurrent_states: dict[int, torch.Tensor]
    conv_kernel_size: dict[int, int]
    is_recurrent_states_initialized: dict[int, bool]
    record_past = True
    recurrent_states_to_keep = 0

    def update_conv_state(
        self, conv_states: torch.Tensor, state_idx: int = 0, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        whole = super().update_conv_state(conv_states, state_idx, *args, **kwargs)  # type: ignore[misc]
        self.conv_states[state_idx] = whole[..., -self.conv_kernel_size[state_idx] :].clone()
        return whole

    def update_recurrent_state(self, recurrent_states: torch.Tensor, state_idx: int = 0, **_: object) -> torch.Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        self.is_recurrent_states_initialized[state_idx] = True
        return recurrent_states


@functools.cache
def _assigning(stock: type) -> Any:
    return type(stock.__name__, (_Assigning, stock), {})


def _new_cache(backbone: PreTrainedModel) -> Cache:
    cache = DynamicCache(config=backbone.config)
    for place, stock in enumerate(cache.layers):
        if hasattr(stock, "update_recurrent_state"):
            cache.layers[place] = object.__new__(_assigning(stock.__class__))
            vars(cache.layers[place]).update(vars(stock), record_past=True)
    return cache


def _fork(cache: Cache) -> Cache:
    """Return a cache that shares this one's tensors, and can go on without changing it.

    Only counters change in place.
    """
    fork = copy.copy(cache)
    fork.layers = list(map(copy.copy, cache.layers))
    for layer in fork.layers:
        for name, value in list(vars(layer).items()):
            if isinstance(value, dict):
                setattr(layer, name, dict(value))
            elif isinstance(value, torch.Tensor) and not value.dim():
                setattr(layer, name, value.clone())
    return fork


def _replayable(
    layer: GradientCheckpointingLayer, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Run one layer under checkpointing. Its second run gets the cache as it was before the first."""
    name = next(name for name, value in kwargs.items() if isinstance(value, Cache))
    waiting = [kwargs.pop(name)]
    before = _fork(waiting[0])

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        was_on = layer.gradient_checkpointing
        layer.gradient_checkpointing = False
        try:
            return forward(*inputs, **kwargs, **{name: waiting.pop() if waiting else _fork(before)})
        finally:
            layer.gradient_checkpointing = was_on

    return checkpoint(run, *args, use_reentrant=False)


@contextmanager
def _keeping_caches(backbone: PreTrainedModel) -> Iterator[None]:
    """Keep the cache under gradient checkpointing.

    Stock gradient checkpointing drops the cache, so that no question would see its state. Ours takes its place.
    """
    checked = [
        module for module in backbone.modules() if module.training and getattr(module, "gradient_checkpointing", False)
    ]
    layers = {layer: vars(layer).get("forward") for layer in checked if isinstance(layer, GradientCheckpointingLayer)}
    for module in checked:
        module.gradient_checkpointing = False
    for layer in layers:
        layer.forward = partial(_replayable, layer, layer.forward)
    try:
        yield
    finally:
        for module in checked:
            module.gradient_checkpointing = True
        for layer, original in layers.items():
            del layer.forward
            vars(layer).update({"forward": original} if original else {})


def worth_sharing(questions: list[Placed], device: torch.device) -> tuple[list[Placed], list[Placed]]:
    """Return the questions whose state is quicker to read once, and those that are quicker behind copies of it."""
    counts: dict[tuple[int, int], int] = defaultdict(int)
    for question in questions:
        counts[question.row, question.state] += 1
    saved = {question: (counts[question.row, question.state] - 1) * question.state_size for question in questions}
    shared = [question for question in questions if saved[question] > 12 * counts[question.row, question.state]]
    if sum({(question.row, question.state): saved[question] for question in shared}.values()) <= call_cost(device):
        return [], questions
    chosen = set(shared)
    return shared, [question for question in questions if question not in chosen]


class StateCache:
    """Runs some questions of one batch."""

    def __init__(self, backbone: PreTrainedModel, input_ids: torch.Tensor, every_layer: bool, recompute: bool) -> None:
        self.backbone = backbone
        self.ids = input_ids
        self.every_layer = every_layer
        self.recompute = recompute
        parameters = inspect.signature(type(backbone).forward).parameters
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"

    def _run(self, cache: Cache, places: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> Layers:
        inputs: dict[str, Any] = {
            "attention_mask": mask.long(),
            "position_ids": positions,
            self.cache_name: cache,
            "use_cache": True,
        }
        if places.device.type == "cpu":  # the delta rule in torch would pad a short question to its chunk of 64
            inputs["chunk_size"] = math.ceil(places.shape[1] / math.ceil(places.shape[1] / 64))
        with _keeping_caches(self.backbone):
            output = self.backbone(self.ids.flatten()[places], **inputs, output_hidden_states=self.every_layer)
        layers = (*(output.hidden_states[:-1] if self.every_layer else ()), output[0])
        return tuple(layer.to(places.device) for layer in layers)

    def _behind(self, cache: Cache, owners: torch.Tensor, *inputs: torch.Tensor) -> Layers:
        forked = _fork(cache)
        forked.reorder_cache(owners)
        return self._run(forked, *inputs)

    def _group(self, records: list[list[Placed]]) -> Iterator[Piece]:
        device = self.ids.device
        width = records[0][0].state_size
        row_size = self.ids.shape[1]
        described = [(first.row * row_size + first.state, first.state_size) for first, *_ in records]
        starts, sizes = torch.tensor(described, device=device).T[:, :, None]
        positions = torch.arange(width, device=device) - (width - sizes)
        seen = positions >= 0
        positions = positions.clamp(min=0)
        cache = _new_cache(self.backbone)
        hidden = self._run(cache, starts + positions, seen, positions)
        yield (starts + positions)[seen], [layer[seen] for layer in hidden]

        asked = [
            (q.stop - q.start, q.row * row_size + q.start, at)
            for at, questions in enumerate(records)
            for q in questions
        ]
        asked.sort(reverse=True)
        extra = width // _CACHE_SHARE + _RECURRENT_TOKENS
        for chunk in in_groups([size for size, _, _ in asked], CHUNK_TOKENS, call_cost(device), extra):
            lengths, firsts, owners = torch.tensor(asked[chunk], device=device).T
            step = torch.arange(asked[chunk][0][0], device=device)
            real = step < lengths[:, None]
            step = torch.minimum(step, lengths[:, None] - 1)
            places = firsts[:, None] + step
            mask = torch.cat([seen[owners], real], 1)
            run = partial(self._behind, cache)
            inputs = owners, places, mask, sizes[owners] + step
            hidden = checkpoint(run, *inputs, use_reentrant=False) if self.recompute else run(*inputs)
            yield places[real], [layer[real] for layer in hidden]

    def pieces(self, questions: list[Placed]) -> Iterator[Piece]:
        by_state = defaultdict(list)
        for question in questions:
            by_state[question.row, question.state].append(question)
        weight = sum(
            question.stop - question.start + question.state_size // _CACHE_SHARE + _RECURRENT_TOKENS
            for question in questions
        )
        self.recompute &= weight > CHUNK_TOKENS
        records = sorted(by_state.values(), key=lambda questions: -questions[0].state_size)
        for group in in_groups(
            [questions[0].state_size for questions in records], CHUNK_TOKENS, 2 * call_cost(self.ids.device)
        ):
            yield from self._group(records[group])
