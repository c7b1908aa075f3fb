"""The rule as a FlexAttention block mask, built from the boundaries with static shapes and no host synchronisation."""

import torch
from torch.nn.attention.flex_attention import BlockMask

from ..layouts.rule import Structure, may_be_seen, sees

BLOCK = 128


def _listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = blocks[:, None].to(torch.int32)
    return blocks.sum(-1, dtype=torch.int32), blocks.argsort(dim=-1, descending=True, stable=True).to(torch.int32)


@torch.compiler.disable  # inductor's CPU kernel cannot take a mask whose tensors are computed in its own graph
def block_mask(structure: Structure[torch.Tensor], reach: int | None = None) -> BlockMask:
    """Build the mask for FlexAttention.

    Blocks that no query sees are skipped, and blocks that every query sees whole run without the rule.
    """
    rows, length = structure.position.shape
    blocks = -(-length // BLOCK)
    # Tokens past the end are seen by no query.
    padded = Structure(
        *(torch.nn.functional.pad(values, (0, blocks * BLOCK - length), value=-1) for values in structure)
    )
    keys = Structure(*(values.view(rows, 1, blocks, BLOCK) for values in padded))
    starts = torch.arange(blocks, device=padded.position.device).view(1, blocks, 1, 1) * BLOCK
    some = may_be_seen(starts, starts + BLOCK, keys).any(-1)
    whole = ((keys.first_viewer <= starts) & (starts + BLOCK - 1 <= keys.last_viewer)).all(-1)
    if reach is not None:
        low, high = padded.position.view(rows, blocks, BLOCK).aminmax(dim=-1)
        some &= (low[:, :, None] - high[:, None] <= reach) & (low[:, None] - high[:, :, None] <= reach)
        whole &= (high[:, :, None] - low[:, None] <= reach) & (high[:, None] - low[:, :, None] <= reach)
    first, last, decide, position = (values.to(torch.int32) for values in padded)

    def mask_mod(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        seen = Structure(first[row, key], last[row, key], decide[row, key], position[row, key])
        return sees(query, position[row, query], seen, reach)

    return BlockMask.from_kv_blocks(
        *_listed(some & ~whole), *_listed(whole), BLOCK_SIZE=BLOCK, mask_mod=mask_mod, seq_lengths=(length, length)
    )
