"""A loss of one's own and `decode` under the stock `Trainer`, on however many ranks there are."""

import json
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

import jev_dataset
from processors import JevCollator, compute_metrics

from .oracle import build
from .records import make_records

RECORDS = [{**record, "id": n, "source": "ab"[n % 2]} for n, record in enumerate(make_records(11))]


def focal_loss(outputs, labels, num_items_in_batch):
    asked = outputs.by_question()
    log_probs = asked.logits.log_softmax(1)
    return -(asked.targets * (1 - log_probs.exp()) ** 2 * log_probs).sum() / num_items_in_batch


def run(folder, batch_size, accumulation):
    model, processor = build()
    encoded = processor.encode_dataset(jev_dataset.load(RECORDS, split="train"), keep=["source"])
    steps = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation, "max_steps": 2}
    sgd = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no"}
    arguments = TrainingArguments(folder, use_cpu=True, per_device_eval_batch_size=2, **steps, **sgd)
    parts = {"compute_loss_func": focal_loss, "compute_metrics": compute_metrics}
    trainer = Trainer(model, arguments, JevCollator(processor), encoded.select(range(8)), **parts)
    trainer.train()
    prediction = trainer.predict(encoded)
    responses = processor.decode(prediction, RECORDS)
    if arguments.process_index == 0:
        weights = torch.cat([parameter.flatten() for parameter in model.head.parameters()]).tolist()
        nll = prediction.metrics["test_mean_source_nll"]
        Path(folder, "result.json").write_text(json.dumps({"weights": weights, "responses": responses, "nll": nll}))


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())
