"""A new readout in one file, as docs/contributing.md describes it."""

import pytest
import torch
from processors.layouts.options import LAYOUTS
from processors.modeling.readouts import READOUTS

import processors
from jev_dataset.example import example_records
from processors.methods.pointer.layout import Isolated
from processors.modeling.readout import Readout, Scores


class Linear(Readout):
    def __init__(self, config, hidden_size):
        super().__init__(config, hidden_size)
        self.score = torch.nn.Linear(hidden_size, 1)

    def forward(self, backbone, path, batch):
        layers = batch.hidden_states(backbone, path)
        return Scores(self.score(layers[-1]).squeeze(-1) * (batch["option_index"] >= 0), layers)

    @classmethod
    def prepare(cls, backbone, processor, name, **hub):
        backbone.resize_token_embeddings(processor.vocab_size, mean_resizing=False)
        return {}


class Toy(Isolated):
    name, readout = "toy", "linear"


def test_it_trains_saves_loads_and_predicts(monkeypatch, backbone, tmp_path):
    monkeypatch.setitem(LAYOUTS, "toy", Toy)
    monkeypatch.setitem(READOUTS, "linear", Linear)
    records = [{**each, "questions": {"angry": each["questions"]["angry"]}} for each in example_records()["train"]]
    data = {"train": records[:200], "test": records[200:240]}
    run = processors.train(data, backbone, tmp_path, option_layout="toy", max_steps=60, learning_rate=1e-2)
    loaded = processors.Predictor.from_pretrained(tmp_path)
    assert type(loaded.model.head) is Linear and run.evaluation.accuracy > 0.9
    assert loaded("I am furious.") == run.predictor("I am furious.")
    pytest.importorskip("onnxruntime")
    with pytest.raises(processors.UnsupportedBackbone, match="toy layout cannot be exported"):
        processors.export(loaded, tmp_path / "onnx")
