"""Each question asked alone, of the unwrapped backbone. It uses none of the product's layout or masks."""

import torch

import jev_dataset
from processors import JevCollator, JevProcessor, PackedDecisionModel

from .zoo import make_backbone, make_tokenizer


def build(name="llama", attention=None, layout="sequential", **options):
    processor = JevProcessor(make_tokenizer(), option_layout=layout, **options)
    return PackedDecisionModel.from_backbone(make_backbone(name, attention), processor), processor


def encode(processor, records):
    return processor.encode_dataset(jev_dataset.load(records)["train"])


def option_logits(model, batch):
    return model(**batch).logits[batch["option_index"] >= 0]


def logits_of(model, processor, records):
    return option_logits(model, JevCollator(processor)(list(encode(processor, records))))


def _parts(ids, markers, isolated):
    """Each token's position, and its part: 0 the state, 1 the question, 2 and up the options, -1 a lone <decide>."""
    positions, parts, part, position, fork = [], [], 0, 0, None
    for token in ids:
        if token == markers.question:
            part = 1
        elif isolated and token == markers.option:
            fork = fork or position
            part, position = part + 1, fork
        elif isolated and token == markers.decide:
            part, position = -1, max(positions) + 1
        positions.append(position)
        parts.append(part)
        position += 1
    return torch.tensor(positions), torch.tensor(parts)


def _hidden(backbone, ids, markers, isolated, two_way):
    inputs, config = {"input_ids": torch.tensor([ids])}, backbone.config
    if isolated or two_way:
        positions, parts = _parts(ids, markers, isolated)
        query, key = parts[:, None], parts[None]
        seen = (key == query) | (key == 0) | ((key == 1) & (query != 0)) | (query == -1)
        seen = seen if two_way else seen.tril()
        masks = {"full_attention": seen}
        if window := getattr(config, "sliding_window", None):
            masks["sliding_attention"] = seen & ((positions[:, None] - positions).abs() < window + two_way)
        masks = {
            kind: torch.where(mask, 0.0, torch.finfo(torch.float32).min)[None, None] for kind, mask in masks.items()
        }
        by_layer = window and getattr(config, "layer_types", None)
        inputs["attention_mask"] = masks if by_layer else masks.get("sliding_attention", masks["full_attention"])
        if isolated:
            inputs["position_ids"] = positions[None] + 2 * (config.model_type == "roberta")
    return backbone(**inputs)[0][0]


def asked_alone(backbone, head, processor, records):
    """The logits of every option, and the mean loss."""
    alone = [
        {"state": record["state"], "questions": {name: question}}
        for record in records
        for name, question in record["questions"].items()
    ]
    logits, losses = [], []
    for row in encode(processor, alone):
        isolated = processor.option_layout == "isolated" and row["question_types"] != [1]
        hidden = _hidden(backbone, row["input_ids"], processor.markers, isolated, processor.two_way)
        keys = head.key(hidden[torch.tensor(row["input_ids"]) == processor.markers.end_option])
        logits.append(keys @ head.query(hidden[-1]) / 16)
        losses.append(torch.nn.functional.cross_entropy(logits[-1], torch.tensor(row["gold"])))
    return torch.cat(logits), torch.stack(losses).mean()


def gradients(loss, *modules):
    parameters = [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def assert_close(found, wanted, tolerance=1e-4):
    assert wanted.abs().max() > 10 * tolerance, "the comparison would be empty"
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0)
