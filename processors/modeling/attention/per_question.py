"""The rule as a sequence for each question, for backbones that a mask cannot isolate."""

from collections.abc import Callable, Iterator

import torch
from torch.utils.checkpoint import checkpoint

from ...layouts.rule import Structure, sees

CHUNK_TOKENS = 8192


def _questions(structure: Structure[torch.Tensor]) -> list[tuple[int, int, int, int, int]]:
    """For each question: its length alone, its batch row, and where its state starts, it starts and it ends."""
    found = []
    for row, (decide, position) in enumerate(zip(structure.decide_index.cpu(), structure.position.cpu())):
        index = torch.arange(len(decide))
        record_start = torch.where(position == 0, index, 0).cummax(0).values
        for start in torch.nonzero((decide != index) & (decide != decide.roll(1))).flatten().tolist():
            stop = int(decide[start]) + 1
            found.append((int(position[start]) + stop - start, row, int(record_start[start]), start, stop))
    return sorted(found, reverse=True)


def _chunks(structure: Structure[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Batch rows `[N, 1]`, token indices `[N, T]` and which of those are not padding, within the token limit."""
    questions = _questions(structure)
    taken = 0
    while taken < len(questions):
        width = questions[taken][0]
        chunk = torch.tensor(questions[taken : taken + max(1, CHUNK_TOKENS // width)], device=structure.position.device)
        taken += len(chunk)
        length, row, state, start, stop = chunk.T[:, :, None]
        step = torch.arange(width, device=chunk.device)
        in_state = step < length - (stop - start)
        yield row, torch.where(in_state, state + step, torch.minimum(stop - length + step, stop - 1)), step < length


def run_per_question(
    run: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]],
    input_ids: torch.Tensor,
    structure: Structure[torch.Tensor],
    two_way: bool,
    recompute: bool,
    in_lockstep: bool,
) -> tuple[torch.Tensor, ...]:
    """Each layer that `run` returns, as `[B, L, H]`. Padding is 0.

    Args:
        run: The backbone, from ids and a mask (2D for a decoder, 4D for an encoder) to hidden states.
        recompute: Keep no activations between chunks, so that memory stays that of one chunk in training too.
        in_lockstep: Call the backbone as often as any other rank does. A sharded one communicates in every call.
    """
    chunks = list(_chunks(structure))
    calls = torch.tensor(max(1, len(chunks)))  # at least one, so that every rank has the same gradients to reduce
    if in_lockstep:
        calls = calls.to(input_ids.device)
        torch.distributed.all_reduce(calls, torch.distributed.ReduceOp.MAX)
    idle = torch.zeros(1, 2, dtype=torch.long, device=input_ids.device)
    chunks += [(idle[:, :1], idle, idle == 0)] * (int(calls) - len(chunks))
    places, states = [], []
    for row, index, real in chunks:
        mask = real.long()
        if two_way:
            mask = (sees(index[:, :, None], None, structure.at((row[:, :, None], index[:, None]))) & real[:, None])[
                :, None
            ]
        if recompute and len(chunks) > 1:
            hidden = checkpoint(run, input_ids[row, index], mask, use_reentrant=False)
        else:
            hidden = run(input_ids[row, index], mask)
        # A question keeps its own tokens. The one that directly follows the state keeps the state's too.
        size = real.sum(1, keepdim=True)
        follows_state = (index[:, -1:] - index[:, :1] + 1 == size) & (size > 1)
        own = real & ((structure.decide_index[row, index] == index[:, -1:]) | follows_state)
        places.append((row * input_ids.shape[1] + index)[own])
        states.append([layer[own] for layer in hidden])
    found, at = [torch.cat(layer) for layer in zip(*states)], torch.cat(places)
    return tuple(
        layer.new_zeros(input_ids.numel(), layer.shape[1]).index_add(0, at, layer).unflatten(0, input_ids.shape)
        for layer in found
    )
