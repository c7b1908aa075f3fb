"""A new head points from each question's `<decide>` marker to one of its options, as in K2-Type and Kev."""

from ..base import Method

METHOD = Method(
    name="pointer",
    package=__name__,
    layouts={"sequential": ".layout.Sequential", "isolated": ".layout.Isolated"},
    readout=".readout.Pointer",
    prompts={"kev": "processors.encoding.prompts.KevPrompt"},
    plan=".plan.PointerPlan",
    graph=".readout.PointerGraph",
)
