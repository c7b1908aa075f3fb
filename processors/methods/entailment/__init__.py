"""An NLI model, a zero-shot classifier or a reranker scores each option against the state, through its own head."""

from ..base import Method

METHOD = Method(
    name="entailment",
    package=__name__,
    layouts={"entailment": ".layout.Pairs", "entailment-tree": ".layout.Tree"},
    readout=".readout.EntailmentReadout",
    prompts={"entailment": ".prompts.HypothesisPrompt"},
    assembly=".layout.EntailmentAssembly",
    plan=".plan.EntailmentPlan",
    graph=".graph.EntailmentGraph",
    export_scorer=".exported.EntailmentExport",
)
