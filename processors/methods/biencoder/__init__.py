"""Each distinct text becomes one vector, and a logit compares a state's vector with an option's."""

from ..base import Method

METHOD = Method(
    name="similarity",
    package=__name__,
    layouts={"bi-encoder": ".layout.BiEncoder"},
    readout=".readout.Similarity",
    prompts={"sentence": ".layout.SentencePrompt"},
    scorer=".readout.CachedScorer",
    plan=".plan.BiEncoderPlan",
    graph=".readout.SimilarityGraph",
)
