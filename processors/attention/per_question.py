"""The rule as a sequence for each question, for backbones that a mask cannot isolate."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from ..encoding.rule import Structure, sees
from ..ragged import in_groups

CHUNK_TOKENS = 8192
Layers = tuple[torch.Tensor, ...]  # hidden states; the backbone's output is the last
Piece = tuple[torch.Tensor, list[torch.Tensor]]  # places in the flattened batch, and each layer's states there


class Placed(NamedTuple):
    """A question: its length with its state, its batch row, and where its state starts, it starts and it ends."""

    length: int
    row: int
    state: int
    start: int
    stop: int

    @property
    def state_size(self) -> int:
        return self.length - (self.stop - self.start)


def find_questions(structure: Structure[torch.Tensor]) -> list[Placed]:
    questions = []
    for row, (decide, position) in enumerate(zip(structure.decide_index.cpu(), structure.position.cpu())):
        index = torch.arange(len(decide))
        record_start = torch.where(position == 0, index, 0).cummax(0).values
        for start in torch.nonzero((decide != index) & (decide != decide.roll(1))).flatten().tolist():
            stop = int(decide[start]) + 1
            questions.append(Placed(int(position[start]) + stop - start, row, int(record_start[start]), start, stop))
    return questions


def call_cost(device: torch.device) -> int:
    """Return about how many tokens take as long as one more call of the backbone."""
    return min(256, 24 * torch.get_num_threads()) if device.type == "cpu" else 2048


def _chunks(
    questions: list[Placed], device: torch.device, cost: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yield batch rows `[N, 1]`, token indices `[N, T]` and which of those are not padding, within the token limit."""
    questions = sorted(questions, reverse=True)
    for group in in_groups([question.length for question in questions], CHUNK_TOKENS, cost):
        length, row, state, start, stop = torch.tensor(questions[group], device=device).T[:, :, None]
        step = torch.arange(questions[group][0].length, device=device)
        in_state = step < length - (stop - start)
        yield row, torch.where(in_state, state + step, torch.minimum(stop - length + step, stop - 1)), step < length


def run_per_question(
    run: Callable[[torch.Tensor, torch.Tensor], Layers],
    input_ids: torch.Tensor,
    structure: Structure[torch.Tensor],
    questions: list[Placed],
    two_way: bool,
    recompute: bool,
    in_lockstep: bool,
) -> Iterator[Piece]:
    """Yield the hidden states of these questions, and of their states.

    Args:
        run: The backbone, from ids and a mask (2D for a decoder, 4D for an encoder) to hidden states.
        recompute: If there are more tokens than one chunk holds, keep no activations, so that memory stays bounded.
        in_lockstep: Call the backbone as often as any other rank does. A sharded one communicates in every call.
    """
    chunks = list(_chunks(questions, input_ids.device, 1 << 30 if in_lockstep else call_cost(input_ids.device)))
    calls = torch.tensor(max(1, len(chunks)))  # at least one, so that every rank has the same gradients to reduce
    if in_lockstep:
        calls = calls.to(input_ids.device)
        torch.distributed.all_reduce(calls, torch.distributed.ReduceOp.MAX)
    idle = torch.zeros(1, 2, dtype=torch.long, device=input_ids.device)
    chunks += [(idle[:, :1], idle, idle == 0)] * (int(calls) - len(chunks))
    is_large = len(chunks) > 1 and (in_lockstep or sum(real.numel() for _, _, real in chunks) > CHUNK_TOKENS)
    for row, index, real in chunks:
        mask = real.long()
        if two_way:
            seen = sees(index[:, :, None], None, structure.at((row[:, :, None], index[:, None])))
            mask = (seen & real[:, None])[:, None]
        ids = input_ids[row, index]
        hidden = checkpoint(run, ids, mask, use_reentrant=False) if recompute and is_large else run(ids, mask)
        # A question keeps its own tokens. The one that directly follows the state keeps the state's too.
        size = real.sum(1, keepdim=True)
        follows_state = (index[:, -1:] - index[:, :1] + 1 == size) & (size > 1)
        in_question = real & ((structure.decide_index[row, index] == index[:, -1:]) | follows_state)
        yield (row * input_ids.shape[1] + index)[in_question], [layer[in_question] for layer in hidden]


def put_together(pieces: Iterable[Piece], input_ids: torch.Tensor) -> Layers:
    """Return each layer as `[B, L, H]`. Padding is 0."""
    places, states = zip(*pieces)
    layers = [torch.cat(layer) for layer in zip(*states)]
    at = torch.cat(places)
    return tuple(
        layer.new_zeros(input_ids.numel(), layer.shape[1]).index_add(0, at, layer).unflatten(0, input_ids.shape)
        for layer in layers
    )
