"""A new method in one file, as docs/architecture.md describes it."""

import pytest
import torch

import processors
from jev_dataset.example import example_records
from processors import methods
from processors.encoding.layout import Layout
from processors.modeling.readout import Readout, Scores


class Linear(Readout):
    def __init__(self, config, hidden_size):
        super().__init__(config, hidden_size)
        self.score = torch.nn.Linear(hidden_size, 1)

    def forward(self, backbone, path, batch):
        layers = batch.hidden_states(backbone, path)
        return Scores(self.score(layers[-1]).squeeze(-1) * (batch["option_index"] >= 0), layers)

    @classmethod
    def prepare(cls, backbone, processor, name, hub):
        backbone.resize_token_embeddings(processor.vocab_size, mean_resizing=False)
        return {}


class Toy(Layout):
    isolates_options = True


METHOD = methods.Method(name="linear", package=__name__, layouts={"toy": "Toy"}, readout="Linear")


def test_it_trains_saves_loads_and_predicts(monkeypatch, backbone, tmp_path):
    monkeypatch.setattr(methods, "METHODS", [*methods.METHODS, METHOD])
    records = [{**each, "questions": {"angry": each["questions"]["angry"]}} for each in example_records()["train"]]
    data = {"train": records[:200], "test": records[200:240]}
    run = processors.train(data, backbone, tmp_path, option_layout="toy", max_steps=60, learning_rate=1e-2)
    loaded = processors.Predictor.from_pretrained(tmp_path)
    assert type(loaded.model.head) is Linear and run.evaluation.accuracy > 0.9
    assert loaded("I am furious.") == run.predictor("I am furious.")
    pytest.importorskip("onnxruntime")
    with pytest.raises(processors.UnsupportedBackbone, match="toy layout cannot be exported"):
        processors.export(loaded, tmp_path / "onnx")
