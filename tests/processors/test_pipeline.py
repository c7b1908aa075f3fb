"""transformers' own pipeline, where it has one."""

import pytest
import transformers

from processors import Predictor

from ..support.processes import python
from ..support.records import TICKET

pytest.importorskip("transformers.decision")
REQUEST = {
    "state": TICKET["state"],
    "questions": {
        "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": "refunds", "shipping": None}},
        "angry": {"type": "noul", "instructions": "Is the customer angry?"},
        "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "normal", "high"]},
    },
}


def test_the_pipeline_answers_as_predictor_does(trained):
    decide, wanted = (
        transformers.pipeline("decision", model=str(trained)),
        Predictor.from_pretrained(trained)(REQUEST)["answers"],
    )
    found = decide(REQUEST)
    assert {name: list(answer) for name, answer in found.items()} == {
        name: list(answer) for name, answer in wanted.items()
    }
    assert found["angry"] == pytest.approx(wanted["angry"])
    for name in ("team", "urgency"):
        assert found[name]["probabilities"] == pytest.approx(wanted[name]["probabilities"])
    with pytest.raises(ValueError, match="not supported"):
        decide({**REQUEST, "assets": {"<image>": {"type": "image"}}})


LATER = """
import sys
from processors import Predictor
assert "torch" not in sys.modules
from transformers import pipeline
print(list(pipeline("decision", model=sys.argv[1])({"state": "Late", "questions": {"late": {"type": "noul"}}})))
"""


@pytest.mark.slow
def test_the_pipeline_may_be_imported_after_predictor(trained):
    assert python("-c", LATER, trained).stdout.strip() == "['late']"
