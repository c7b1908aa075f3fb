"""The rule on plain sdpa, without the work that it forbids.

Queries are cut into tiles, and each tile attends to just the keys that one of its queries sees. Tiles of like shape
run as one batch. A long state attends to itself with no square mask, so memory is linear in its length. On a CPU each
such state has a call of its own. A GPU would wait on so many launches, so there the shapes are fewer and coarser.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..encoding.rule import Structure, may_be_seen, sees
from .masks import additive, on_host

IMPLEMENTATION = "jev_tiles"
_SMALLEST_TILE = 64
_LARGEST_TILE = 2048
_LONG_STATE = 96
# cuDNN is left out: it builds a graph for each shape, and every batch brings new ones.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TileGroup(NamedTuple):
    """`count` tiles of one shape. Without a mask they are states that attend to themselves."""

    count: int  # type: ignore[assignment]
    queries: int
    keys: int
    mask: torch.Tensor | None


class Tiling(NamedTuple):
    """Indices count through the batch's rows end to end. `restore` finds each token among the groups' queries."""

    groups: list[TileGroup]
    queries: torch.Tensor
    keys: torch.Tensor
    restore: torch.Tensor
    causal: bool


def _flatten(structure: Structure[torch.Tensor]) -> Structure[np.ndarray]:
    rows, length = structure.position.shape
    first, last, decide, position = on_host(*structure)
    shift = np.arange(rows)[:, None] * length
    return Structure((first + shift).ravel(), (last + shift).ravel(), (decide + shift).ravel(), position.ravel())


def _long_states(
    flat: Structure[np.ndarray], starts: np.ndarray, stops: np.ndarray, reach: int | None
) -> list[tuple[int, int]]:
    states = []
    for start, stop in zip(starts[stops - starts >= _LONG_STATE], stops[stops - starts >= _LONG_STATE]):
        in_question = flat.decide_index[start:stop] != np.arange(start, stop)
        size = int(in_question.argmax()) if in_question.any() else stop - start
        if size >= _LONG_STATE and (reach is None or size <= reach + 1):
            states.append((int(start), int(start + size)))
    return states


def _padded(size: int) -> int:
    """Round a size up by about a quarter at most, so that few shapes occur."""
    step = max(8 if size <= 32 else 32, (1 << size.bit_length()) // 8)
    return -(-size // step) * step


def _tiles(
    flat: Structure[np.ndarray], reach: int | None
) -> tuple[list[tuple[int, int]], list[tuple[np.ndarray, np.ndarray]]]:
    """Return the long states as spans, and the queries and keys of every other tile."""
    length = len(flat.position)
    starts = np.flatnonzero(flat.position == 0)  # of records, and of each padding token
    stops = np.append(starts[1:], length)
    states = _long_states(flat, starts, stops, reach)
    if reach is None and (flat.decide_index == np.arange(length)).all() and len(starts) * 4 <= length:
        # With no question, these are texts that see only themselves. Each short one is a tile.
        short = stops - starts < _LONG_STATE
        return states, [(text, text) for text in map(np.arange, starts[short], stops[short])]
    seen = np.cumsum(
        np.bincount(flat.first_viewer, minlength=length + 1) - np.bincount(flat.last_viewer + 1, minlength=length + 1)
    )
    tiles = []
    for at, end in zip([0, *(stop for _, stop in states)], [*(start for start, _ in states), length]):
        while at < end:
            # A tile grows with its keys, so that copies of the keys never outweigh the queries by much.
            keys_seen = seen[at] if reach is None else min(seen[at], reach)
            stop = min(end, at + int(np.clip(keys_seen // 2, _SMALLEST_TILE, _LARGEST_TILE)))
            first, last = np.searchsorted(starts, [at, stop - 1], "right") - 1
            near = flat.at(slice(starts[first], stops[last]))
            wanted = may_be_seen(at, stop, near)
            if reach is not None:
                positions = flat.position[at:stop]
                wanted &= (near.position >= positions.min() - reach) & (near.position <= positions.max() + reach)
            tiles.append((np.arange(at, stop), starts[first] + np.flatnonzero(wanted)))
            at = stop
    return states, tiles


def _doubled(size: int) -> int:
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())


def _state_groups(
    states: list[tuple[int, int]], two_way: bool, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[TileGroup, np.ndarray]]:
    """Yield the groups of long states, with their tokens. A shorter state repeats its last token, which none sees."""
    by_size = defaultdict(list)
    for start, stop in states:
        by_size[start if device.type == "cpu" else _doubled(stop - start)].append((start, stop))
    for members in by_size.values():
        starts, stops = np.array(members).T[:, :, None]
        places = starts + np.arange((stops - starts).max())
        mask = None
        if two_way and (places >= stops).any():
            mask = additive(torch.from_numpy(places < stops)[:, None, None], dtype).to(device)
        yield TileGroup(len(members), places.shape[1], places.shape[1], mask), np.minimum(places, stops - 1).ravel()


def make_plans(
    structure: Structure[torch.Tensor],
    two_way: bool,
    reaches: Iterable[int | None],
    dtype: torch.dtype,
    device: torch.device | None = None,
) -> dict[int | None, Tiling]:
    """Return a plan for each reach, on the structure's device unless another is given."""
    flat = _flatten(structure)
    return {reach: _plan(flat, two_way, reach, dtype, device or structure.position.device) for reach in reaches}


def _plan(
    flat: Structure[np.ndarray], two_way: bool, reach: int | None, dtype: torch.dtype, device: torch.device
) -> Tiling:
    states, tiles = _tiles(flat, reach)
    of_states = list(_state_groups(states, two_way, dtype, device))
    groups = [group for group, _ in of_states]
    all_queries = [places for _, places in of_states]
    all_keys = list(all_queries)
    rounded = _padded if device.type == "cpu" else _doubled
    by_shape = defaultdict(list)
    for tile in tiles:
        by_shape[rounded(len(tile[0])), rounded(len(tile[1]))].append(tile)
    placed = Structure(*torch.from_numpy(np.stack(list(flat))).to(device))
    for members in by_shape.values():
        # Short tiles repeat their last query, whose copies are ignored, and their last key, whose copies are masked.
        queries, keys = (
            np.stack([tile[side].take(np.arange(size), mode="clip") for tile in members])
            for side in (0, 1)
            for size in [max(len(tile[side]) for tile in members)]
        )
        query = torch.from_numpy(queries).to(device)[:, :, None]
        key = torch.from_numpy(keys).to(device)[:, None]
        real = torch.from_numpy(np.diff(keys, prepend=-1) > 0).to(device)[:, None]
        mask = sees(query, None if reach is None else placed.position[query], placed.at(key), reach) & real
        groups.append(TileGroup(len(members), queries.shape[1], keys.shape[1], additive(mask[:, None], dtype)))
        all_queries.append(queries.ravel())
        all_keys.append(keys.ravel())
    queries = np.concatenate(all_queries)
    keys = np.concatenate(all_keys)
    restore = np.unique(queries, return_index=True)[1]
    indices = [torch.from_numpy(indices).to(device) for indices in (queries, keys, restore)]
    return Tiling(groups, indices[0], indices[1], indices[2], not two_way)


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Tiling, **options: Any) -> torch.Tensor:
    """Compute attention from `[B, H, L, D]` inputs to a `[B, L, H, D]` output."""

    def gather(states: torch.Tensor, indices: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        picked = states.transpose(1, 2).flatten(0, 1).index_select(0, indices)
        parts = picked.split([group.count * size for group, size in zip(plan.groups, sizes)])
        return [part.unflatten(0, (group.count, -1)).transpose(1, 2) for group, part in zip(plan.groups, parts)]

    query_sizes = [group.queries for group in plan.groups]
    key_sizes = [group.keys for group in plan.groups]
    inputs = (
        gather(query, plan.queries, query_sizes),
        gather(key, plan.keys, key_sizes),
        gather(value, plan.keys, key_sizes),
    )
    shared = query.shape[1] // key.shape[1]
    grouped = query.device.type == "cpu"  # with a mask, only the CPU's fused kernel shares keys among heads
    outputs = []
    for group, queries, keys, values in zip(plan.groups, *inputs):
        if shared > 1 and not grouped:
            keys = keys.repeat_interleave(shared, 1)
            values = values.repeat_interleave(shared, 1)
        mask = None if group.mask is None else group.mask.to(queries.dtype)
        attended = scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None and plan.causal, enable_gqa=grouped, **options
        )
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, plan.restore).unflatten(0, (query.shape[0], -1))


@torch.compiler.disable  # the plan's shapes change with every batch
def _forward(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    jev_plans: list[Tiling] | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attend tile by tile.

    `jev_plans` holds one plan for all layers, or one a layer. Without it this is transformers' own sdpa.
    """
    if jev_plans is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)
    if any(kwargs.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise ValueError("sdpa cannot apply this backbone's score cap, sinks or bias")
    plan = jev_plans[module.layer_idx if len(jev_plans) > 1 else 0]
    if query.device.type != "cpu":
        with sdpa_kernel(_KERNELS):
            return attend(query, key, value, plan, dropout_p=dropout, scale=scaling), None
    with torch.autocast("cpu", enabled=False):  # the CPU's 16-bit attention kernel is several times slower
        attended = attend(query.float(), key.float(), value.float(), plan, dropout_p=dropout, scale=scaling)
    return attended.to(value.dtype), None


AttentionInterface.register(IMPLEMENTATION, _forward)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
