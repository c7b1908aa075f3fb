"""`Method` ties together the parts that make one way of answering questions.

A part is named as ".module.Class" within the method's folder, and is imported on first use. So listing the methods
imports neither torch nor transformers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..deploy.gguf import Decider
    from ..deploy.graph import Graph, OpenGraph
    from ..encoding.assembly import Assembly
    from ..encoding.layout import Layout
    from ..encoding.prompts import Prompt
    from ..modeling.readout import Readout
    from ..scorers.onnx import ExportScorer
    from ..scorers.packed import PackedScorer
    from ..training.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Method:
    """A method needs a layout and a readout. Each other part has a default that suits any readout.

    Attributes:
        name: What a saved model's config calls its `readout`.
        package: The folder that holds the parts.
        layouts: By the value of `option_layout`, the `Layout` that places each token and says who sees it.
        readout: The `Readout`, which turns hidden states into a logit for each option.
        prompts: By name, each `Prompt` that a saved processor of this method may have.
        assembly: The `Assembly`, which turns texts into sequences.
        scorer: The `Scorer`, which turns records into logits at prediction time.
        plan: The `Plan`, which has the defaults and the stages of `train`.
        graph: The `Graph` for ONNX. Without one, `export` refuses the method.
        explains: Whether its scorer can give the evidence for an answer.
        fewest_parameters: If it can ask a plain language model, the size from which that answers well.
        export_scorer: The `Scorer` of an export whose graph is an `OpenGraph`, and so has no questions built in.
        gguf: The `Decider`, which tells llama.cpp how to ask the model. Without one, `export` writes no GGUF file.
    """

    name: str
    package: str
    layouts: Mapping[str, str]
    readout: str
    prompts: Mapping[str, str] = field(default_factory=dict)
    assembly: str = "processors.encoding.assembly.Assembly"
    scorer: str = "processors.scorers.packed.PackedScorer"
    plan: str = "processors.training.plan.Plan"
    graph: str | None = None
    explains: bool = False
    fewest_parameters: int | None = None
    export_scorer: str | None = None
    gguf: str | None = None

    def _load(self, part: str) -> Any:
        module, _, name = part.rpartition(".")
        return getattr(import_module(module or self.package, self.package), name)

    def layout_class(self, name: str) -> "type[Layout]":
        return self._load(self.layouts[name])

    def prompt_class(self, name: str) -> "type[Prompt]":
        return self._load(self.prompts[name])

    def readout_class(self) -> "type[Readout]":
        return self._load(self.readout)

    def assembly_class(self) -> "type[Assembly]":
        return self._load(self.assembly)

    def scorer_class(self) -> "type[PackedScorer]":
        return self._load(self.scorer)

    def plan_class(self) -> "type[Plan]":
        return self._load(self.plan)

    def graph_class(self) -> "type[Graph | OpenGraph] | None":
        return self._load(self.graph) if self.graph else None

    def export_scorer_class(self) -> "type[ExportScorer] | None":
        return self._load(self.export_scorer) if self.export_scorer else None

    def gguf_class(self) -> "type[Decider] | None":
        return self._load(self.gguf) if self.gguf else None
