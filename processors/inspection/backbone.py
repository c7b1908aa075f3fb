"""`check_backbone`: how a backbone would be run, and how exact that is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers import AutoModel
from typing_extensions import Unpack

from jev_dataset.display.results import Block, Line, Result
from jev_dataset.io.outputs import PathLike
from jev_dataset.keywords import checks_keywords

from ..attention.probe import Verdict, choose_path
from ..backbones.config import position_limit, window_of
from ..modeling.loading import load_backbone
from ..options import Loading, LoadingOptions


@dataclass(repr=False)
class BackboneCheck(Result):
    model_type: str
    verdict: Verdict
    window: int | None
    max_positions: int | None

    def to_dict(self) -> dict[str, Any]:
        path, error, leak, rejected = self.verdict
        return {
            "model_type": self.model_type,
            "path": path.name,
            "two_way": path.two_way,
            "window": self.window,
            "max_positions": self.max_positions,
            "isolated_options": path.isolates_options,
            "error": error,
            "leak": leak,
            "rejected": rejected,
        }

    def _blocks(self) -> Iterator[Block]:
        path, error, leak, rejected = self.verdict
        worded = {"path": f"{path.name}: {path.description}", "error": f"{error:.1e}", "leak": f"{leak:.1e}"}
        for name, value in {**self.to_dict(), **worded, "rejected": "; ".join(rejected) or None}.items():
            yield Line(f"{name.replace('_', ' '):<17}{'none' if value is None else value}")


@checks_keywords
def check_backbone(name: PathLike, **options: Unpack[LoadingOptions]) -> BackboneCheck:
    """Find a backbone's attention path, and measure its error against each question asked alone.

    Args:
        options: For `AutoModel.from_pretrained`.

    >>> processors.check_backbone(backbone).verdict.error < 1e-4
    True
    """
    backbone, _ = load_backbone(name, AutoModel, Loading.of(options))
    config = backbone.config
    verdict = choose_path(backbone)
    return BackboneCheck(config.model_type, verdict, window_of(config), position_limit(config, verdict.path.offset))
