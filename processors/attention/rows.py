"""The rule as a row for each question, for backbones that a mask cannot isolate."""

from collections.abc import Callable, Iterator

import torch
from torch.utils.checkpoint import checkpoint

from .rule import Structure, sees

CHUNK_TOKENS = 8192


def _question_rows(structure: Structure) -> list[tuple[int, int, int, int, int]]:
    """For each question: its length alone, its batch row, and where its state starts, it starts and it ends."""
    found = []
    for row, (decide, position) in enumerate(zip(structure.decide_index.cpu(), structure.position.cpu())):
        index = torch.arange(len(decide))
        record_start = torch.where(position == 0, index, 0).cummax(0).values
        for start in torch.nonzero((decide != index) & (decide != decide.roll(1))).flatten().tolist():
            stop = int(decide[start]) + 1
            found.append((int(position[start]) + stop - start, row, int(record_start[start]), start, stop))
    return sorted(found, reverse=True)


def _chunks(structure: Structure) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Batch rows `[N, 1]`, token indices `[N, T]` and which of those are not padding, within the token limit."""
    questions = _question_rows(structure)
    taken = 0
    while taken < len(questions):
        width = questions[taken][0]
        chunk = torch.tensor(questions[taken : taken + max(1, CHUNK_TOKENS // width)], device=structure.position.device)
        taken += len(chunk)
        length, row, state, start, stop = chunk.T[:, :, None]
        step = torch.arange(width, device=chunk.device)
        in_state = step < length - (stop - start)
        yield row, torch.where(in_state, state + step, torch.minimum(stop - length + step, stop - 1)), step < length


def run_rows(
    run: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    input_ids: torch.Tensor,
    structure: Structure,
    two_way: bool,
    recompute: bool,
    in_lockstep: bool,
) -> torch.Tensor:
    """Hidden states `[B, L, H]`, right at every question's tokens.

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
        own = real & (structure.decide_index[row, index] == index[:, -1:])
        places.append((row * input_ids.shape[1] + index)[own])
        states.append(hidden[own])
    found = torch.cat(states)
    return (
        found.new_zeros(input_ids.numel(), found.shape[1])
        .index_add(0, torch.cat(places), found)
        .unflatten(0, input_ids.shape)
    )
