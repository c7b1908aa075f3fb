"""A bi-encoder reads a long state as passages, and each option learns which of them matter."""

from ..base import Method

METHOD = Method(
    name="passages",
    package=__name__,
    layouts={"passages": ".layout.Passages"},
    readout=".readout.PassageReadout",
    prompts={"passages": ".layout.PassagePrompt"},
    assembly=".layout.PassageAssembly",
    scorer=".readout.PassageScorer",
    plan=".plan.PassagesPlan",
    graph=".readout.PassagesGraph",
    explains=True,
)
