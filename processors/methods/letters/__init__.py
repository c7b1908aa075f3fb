"""A chat model answers with an option's letter, as in transformers' decision pipeline."""

from ..base import Method

METHOD = Method(
    name="letters",
    package=__name__,
    layouts={"letters": ".layout.Letters"},
    readout=".readout.LettersReadout",
    prompts={"letters": ".layout.LettersPrompt"},
    scorer=".readout.LettersScorer",
    plan=".plan.LettersPlan",
    fewest_parameters=1_500_000_000,  # much smaller models cannot connect a letter with an option
    gguf=".readout.LettersDecider",
)
