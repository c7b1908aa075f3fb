"""A language model's own head scores each option by the probability of its words."""

from ..base import Method

METHOD = Method(
    name="likelihood",
    package=__name__,
    layouts={"likelihood": ".layout.Likelihood"},
    readout=".readout.LikelihoodReadout",
    prompts={"likelihood": ".layout.LikelihoodPrompt"},
    assembly=".layout.LikelihoodAssembly",
    plan=".plan.LikelihoodPlan",
    fewest_parameters=0,
)
