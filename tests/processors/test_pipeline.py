"""transformers' own pipeline and server, where it has them."""

import socket
import subprocess
import sys
import time

import pytest
import transformers

import jev_dataset
import processors
from processors import Predictor

from ..support.processes import environment, free_port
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
# More options than the stock server takes, and more questions than one request may hold.
WIDE = {"state": "Late", "questions": {f"q{n}": {"type": "noul", "instructions": f"Is it {n}?"} for n in range(70)}}
WIDE["questions"]["many"] = {"type": "choice", "instructions": "Which?", "criteria": list(map(str, range(77)))}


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


def test_the_sdk_reaches_a_model_through_transformers_serve(trained, tmp_path):
    sdk = pytest.importorskip("typesafe_sdk")
    port, log = free_port(), tmp_path / "server.log"
    command = [
        sys.executable,
        "-m",
        "processors.cli",
        "serve",
        str(trained),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with log.open("w") as output, subprocess.Popen(command, env=environment(), stdout=output, stderr=output) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.3)
            assert server.poll() is None, log.read_text()
            client = sdk.TypeSafeClient(
                api_key="loopback", base_url=f"http://127.0.0.1:{port}", model=str(trained), timeout=120
            )
            found = client.system_one(**REQUEST)
            taught = processors.label(f"http://127.0.0.1:{port}", [WIDE])
        finally:
            server.terminate()
    wanted = Predictor.from_pretrained(trained)(REQUEST)
    wide = Predictor.from_pretrained(trained)(WIDE)["answers"]
    taught = jev_dataset.to_record(taught[0])["questions"]
    assert taught["many"]["teacher"] == pytest.approx(wide["many"]["probabilities"], abs=1e-5)
    assert taught["q69"]["teacher"] == pytest.approx(wide["q69"]["noul"], abs=1e-5)
    assert found.usage.input_tokens == wanted["usage"]["input_tokens"]
    assert found.answers["team"].probabilities == pytest.approx(wanted["answers"]["team"]["probabilities"], abs=1e-6)
    assert found.answers["urgency"].score == pytest.approx(wanted["answers"]["urgency"]["score"], abs=1e-6)
