"""Runs a backbone on packed rows, along one of the paths that isolate questions."""

from typing import Any, NamedTuple

import torch

from .. import backbones
from ..attention import tiles
from ..attention.dense import additive, as_boolean, dense_mask
from ..attention.flex import block_mask
from ..attention.rows import run_rows
from ..attention.rule import Structure


class Path(NamedTuple):
    """How one backbone is run.

    Attributes:
        name: "tiles" (structured sdpa), "flex", "mask" (dense) or "rows" (a row for each question).
        two_way: The backbone is an encoder.
        offset: What the backbone calls its first position.
        inclusive_window: The config's window is the furthest distance seen, and not the first one unseen.
    """

    name: str
    two_way: bool
    offset: int = 0
    inclusive_window: bool = False


def _hidden(backbone: Any, **inputs: Any) -> torch.Tensor:
    no_cache = {"use_cache": False} if getattr(backbone.config, "use_cache", False) else {}
    return backbone(**inputs, **no_cache)[0]


def _reaches(config: Any, path: Path) -> dict[str, int | None]:
    """The furthest distance that each type of layer sees."""
    window = backbones.window_of(config)
    reach = window and window - (not path.inclusive_window)
    types = backbones.layer_types(config) or [backbones.WINDOWED]
    return {kind: reach if kind == backbones.WINDOWED else None for kind in types}


def _by_rows(backbone: Any, path: Path, input_ids: torch.Tensor, structure: Structure) -> torch.Tensor:
    def run(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return _hidden(backbone, input_ids=ids, attention_mask=additive(mask, backbone.dtype) if path.two_way else mask)

    sharded = any(hasattr(module, "unshard") for module in backbone.modules())
    return run_rows(run, input_ids, structure, path.two_way, backbone.training and torch.is_grad_enabled(), sharded)


def hidden_states(
    backbone: Any, path: Path, input_ids: torch.Tensor, structure: Structure, given: torch.Tensor | None = None
) -> torch.Tensor:
    """The backbone's last hidden states. A `given` 4D mask replaces the rule; the backbone's windows still apply."""
    given = None if given is None else as_boolean(given)
    if path.name in ("rows", "flex") and given is not None:
        if not torch.equal(given, dense_mask(structure)):
            raise ValueError(f"this backbone runs on the {path.name} path, which cannot follow a mask of your own")
        given = None
    if path.name == "rows":
        return _by_rows(backbone, path, input_ids, structure)

    reaches, extra = _reaches(backbone.config, path), {}
    distinct = list(dict.fromkeys(reaches.values()))
    if path.name == "tiles" and given is None:
        plans = {reach: tiles.make_plan(structure, path.two_way, reach, backbone.dtype) for reach in distinct}
        layers = (
            [reaches[kind] for kind in backbones.layer_types(backbone.config) or []] if len(plans) > 1 else distinct
        )
        extra["jev_plans"] = [plans[reach] for reach in layers]
        # Any 4D mask stops transformers from building an L×L one of its own.
        masks = dict.fromkeys(
            distinct, torch.zeros(len(input_ids), 1, 1, 1, dtype=backbone.dtype, device=input_ids.device)
        )
    elif path.name == "flex":
        masks = {reach: block_mask(structure, reach) for reach in distinct}
    else:
        masks = {}
        for reach in distinct:
            mask = dense_mask(structure, reach) if given is None else given
            if given is not None and reach is not None:
                mask = mask & (
                    (structure.position[:, None, :, None] - structure.position[:, None, None]).abs() <= reach
                )
            masks[reach] = additive(mask, backbone.dtype)
    by_type = masks[distinct[0]] if len(masks) == 1 else {kind: masks[reach] for kind, reach in reaches.items()}
    return _hidden(
        backbone, input_ids=input_ids, position_ids=structure.position + path.offset, attention_mask=by_type, **extra
    )
