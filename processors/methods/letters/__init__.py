"""A chat model answers with an option's letter, as in transformers' decision pipeline."""

from ..base import Method

METHOD = Method(
    name="letters",
    package=__name__,
    layouts={"letters": ".layout.Letters"},
    readout=".readout.LettersReadout",
    prompts={"letters": ".layout.LettersPrompt"},
    plan=".plan.LettersPlan",
    gguf=".gguf.LettersDecider",
)
