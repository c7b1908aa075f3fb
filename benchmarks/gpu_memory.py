"""Checks on a GPU that the most tokens which `train` would put in a step really fit, and times such steps.

The backbones have the shapes of real ones, with random weights. A tensor takes up the rest of the GPU, so that
`--free` GiB are left. `--cpu` rehearses the script with one layer of each.
"""

import argparse
import gc
import random
import tempfile
import time
import warnings
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, TrainingArguments

import jev_dataset
import processors
from processors import JevCollator, JevProcessor, PackedDecisionModel
from processors.methods import method_of
from processors.training.devices import tokens_that_fit

from .gpu import QWEN, on
from .inputs import ENCODER, TOKENIZER, report

GIB = 1 << 30
STEPS = 4
_DEBERTA = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_DEBERTA |= {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
_DEBERTA |= {"share_att_key": True, "position_biased_input": False, "norm_rel_ebd": "layer_norm"}
_QWEN = {**QWEN, "tie_word_embeddings": True}
# name: (architecture, whose tokenizer, what differs from the architecture's default config)
SHAPES = {
    "BERT-base": ("bert", ENCODER, {"num_labels": 1}),
    "ModernBERT-base": ("modernbert", ENCODER, {"num_labels": 1}),
    "DeBERTa-v3-base": ("deberta-v2", ENCODER, {**_DEBERTA, "num_labels": 1}),
    "Qwen3-0.6B": ("qwen3", TOKENIZER, _QWEN),
    "Qwen3-1.7B": ("qwen3", TOKENIZER, {**_QWEN, "hidden_size": 2048, "intermediate_size": 6144}),
}


class Case(NamedTuple):
    shape: str
    layout: str
    lora_rank: int = 0
    checkpointing: bool = False


CASES = [
    Case("BERT-base", "bi-encoder"),
    Case("BERT-base", "entailment"),
    Case("ModernBERT-base", "entailment-tree"),
    Case("DeBERTa-v3-base", "entailment-tree"),
    Case("Qwen3-0.6B", "sequential"),
    Case("Qwen3-0.6B", "likelihood"),
    Case("Qwen3-0.6B", "likelihood", lora_rank=16),
    Case("Qwen3-1.7B", "likelihood", lora_rank=16, checkpointing=True),
]


def make_records(count):
    """Return records with a state of 20 to 250 words, and two choices of four options each."""
    draws = random.Random(0)
    words = ["the", "a", "of", "bank", "card", "was", "late", "and", "we", "sent", "it", "back", "today", "please"]

    def text(least, most):
        return " ".join(draws.choices(words, k=draws.randint(least, most)))

    def choice():
        options = [f"{number} {text(3, 8)}" for number in range(4)]
        return {"type": "choice", "instructions": text(5, 12), "criteria": options, "label": options[0]}

    return [{"state": text(20, 250), "questions": {"first": choice(), "second": choice()}} for _ in range(count)]


def make_model(case, device):
    architecture, tokenizer, shape = SHAPES[case.shape]
    config = AutoConfig.for_model(architecture, **shape | ({"num_hidden_layers": 1} if device == "cpu" else {}))
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        processor = JevProcessor.from_backbone(folder, option_layout=case.layout)
    with torch.device(device):
        backbone = method_of(case.layout).readout_class().auto_class.from_config(config)
    model = PackedDecisionModel.from_backbone(backbone, processor).to(device)
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return (processors.add_lora(model, processor, case.lora_rank) if case.lora_rank else model).train(), processor


def measure(case, records, device):
    model, processor = make_model(case, device)
    is_gpu = device == "cuda"
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, bf16=is_gpu, per_device_train_batch_size=1, gradient_checkpointing=case.checkpointing
        )
    budget = tokens_that_fit(model, arguments) if is_gpu else 600
    packs = processors.pack(processor.encode_dataset(records), processor, budget).select(range(STEPS + 1))
    batches = [on(device, JevCollator(processor)([pack])) for pack in packs]
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True)
    ends = []
    try:
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, enabled=is_gpu):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.get_device_module(device).synchronize()
            ends.append(time.perf_counter())
    except torch.OutOfMemoryError:
        return {"budget": budget, "error": "out of memory"}
    tokens = sum(batch["input_ids"].numel() for batch in batches[1:])
    return {"budget": budget, "tokens_a_second": tokens / (ends[-1] - ends[0])}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--free", type=float, default=16, help="GiB of the GPU that are left to train in")
    args = parser.parse_args(argv)
    if not args.cpu and not torch.cuda.is_available():
        parser.error("there is no GPU; --cpu rehearses the script")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    records = jev_dataset.load(make_records(800), split="train")
    if args.cpu:
        for case in CASES:
            report(**case._asdict(), **measure(case, records, "cpu"))
        return
    taken = torch.empty(max(0, torch.cuda.mem_get_info()[0] - int(args.free * GIB)), dtype=torch.uint8, device="cuda")
    for case in CASES:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        figures = measure(case, records, "cuda")
        report(**case._asdict(), **figures, peak_gib=(torch.cuda.max_memory_allocated() - len(taken)) / GIB)


if __name__ == "__main__":
    main()
