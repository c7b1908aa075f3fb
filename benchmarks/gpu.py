"""Checks and times the attention paths on a GPU. It needs only torch and transformers.

The rows are random tokens in the shapes of the benchmark's data sets, and the backbone has Qwen3-0.6B's shape.
`--cpu` rehearses the script on a tiny model, forward only, since FlexAttention has no backward pass on a CPU.
"""

import argparse
import random
import time
from types import SimpleNamespace

import torch
from transformers import AutoModel, Qwen3Config

from processors.batching.bins import fill_bins
from processors.collator import JevCollator
from processors.layouts.markers import Markers
from processors.model import PackedDecisionModel

from .inputs import report

QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}
TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 1000,
}
# state tokens (least, most), questions, instruction tokens, options, tokens an option
SHAPES = {
    "nlupp-banking": ((4, 24), 48, 10, 2, 1),
    "banking77": ((6, 30), 1, 6, 77, 4),
    "emobank": ((6, 60), 4, 10, 5, 2),
    "jevbench": ((80, 460), 9, 13, 3, 3),
}
MARKERS = Markers(1, 2, 3, 4, 5)
PROCESSOR = SimpleNamespace(
    markers=MARKERS,
    new_markers=[],
    bos_token_id=None,
    pad_token_id=0,
    vocab_size=1000,
    option_layout="sequential",
    two_way=False,
    tokenizer=SimpleNamespace(cls_token_id=None),
)


def make_row(shape, rng):
    state, questions, instruction, options, option = shape

    def text(count):
        return rng.choices(range(6, 1000), k=count)

    ids = [MARKERS.state, *text(rng.randint(*state))]
    for _ in range(questions):
        listed = [token for _ in range(options) for token in (MARKERS.option, *text(option), MARKERS.end_option)]
        ids += [MARKERS.question, *text(instruction), *listed, MARKERS.decide]
    return {"input_ids": ids, "question_types": [0] * questions, "gold": ([1.0] + [0.0] * (options - 1)) * questions}


def packed_batches(rows, budget, device):
    bins = fill_bins([len(row["input_ids"]) for row in rows], budget)
    joined = [
        {name: [value for index in members for value in rows[index][name]] for name in rows[0]} for members in bins
    ]
    return [on(device, JevCollator(PROCESSOR, pad_to_multiple_of=budget)([row])) for row in joined]


def padded_batches(rows, device):
    return [
        on(device, JevCollator(PROCESSOR, return_mask=True)(rows[start : start + 16]))
        for start in range(0, len(rows), 16)
    ]


def on(device, batch):
    return {name: values.to(device) for name, values in batch.items()}


def make_model(shape, attention, device):
    torch.manual_seed(0)
    backbone = AutoModel.from_config(Qwen3Config(**shape), attn_implementation=attention)
    return PackedDecisionModel.from_backbone(backbone, PROCESSOR).to(device).train()


def check(rows, device):
    """Outputs, and on a GPU gradients, against the dense mask in fp32."""
    (batch, *_), found = packed_batches(rows, 2048, device), {}
    ways = {"mask": "eager", "tiles": "sdpa", "flex": "flex_attention", "compiled_flex": "flex_attention"}
    for name, attention in ways.items():
        model = make_model(TINY, attention, device)
        assert name.endswith(model.verdict.path.name), model.verdict
        with torch.set_grad_enabled(device == "cuda"):
            output = (torch.compile(model) if name == "compiled_flex" else model)(**batch)
        gradients = torch.autograd.grad(output.loss, list(model.parameters())) if device == "cuda" else []
        found[name] = torch.cat([values.flatten() for values in (output.logits, *gradients)])
    errors = {f"{name}_error": (found[name] - found["mask"]).abs().max().item() for name in list(ways)[1:]}
    report(**errors)
    assert all(error < 1e-4 for error in errors.values())
    torch.compiler.reset()


def seconds(model, batches, device, strict=False):
    """One pass after a warm-up. `strict` makes a recompilation or a host synchronisation an error."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def run(chosen):
        for batch in chosen:
            with (
                torch.autocast(device, torch.bfloat16, enabled=device == "cuda"),
                torch.set_grad_enabled(device == "cuda"),
            ):
                loss = model(**batch).loss
            if device == "cuda":
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    run(batches[:1] * 2)
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    with torch._dynamo.config.patch(error_on_recompile=strict):
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error" if strict else "default")
        run(batches)
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    return time.perf_counter() - start


def matrix_rate(device):
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (256, torch.float32)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    for _ in range(2):  # the first round warms up
        start = time.perf_counter()
        for _ in range(20):
            matrix @ matrix
        torch.get_device_module(device).synchronize()
    return 20 * 2 * size**3 / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    args, rng = parser.parse_args(), random.Random(0)
    device, shape, count, budget = ("cpu", TINY, 4, 1024) if args.cpu else ("cuda", QWEN, 512, 16_384)
    sets = {name: [make_row(SHAPES[name], rng) for _ in range(count)] for name in ("nlupp-banking", "jevbench")}
    sets["mix"] = rng.sample([make_row(each, rng) for each in SHAPES.values() for _ in range(count // 4)], count)
    check(sets["mix"], device)
    plain, flex = (
        make_model(shape, "sdpa", device),
        torch.compile(make_model(shape, "flex_attention", device), dynamic=False),
    )
    weights, peak = sum(parameter.numel() for parameter in plain.backbone.layers.parameters()), matrix_rate(device)
    for name, rows in sets.items():
        base, packed = seconds(plain, padded_batches(rows, device), device), packed_batches(rows, budget, device)
        by_length = seconds(plain, padded_batches(sorted(rows, key=lambda row: len(row["input_ids"])), device), device)
        tiles, blocks = seconds(plain, packed, device), seconds(flex, packed, device, strict=True)
        work = (2 if args.cpu else 6) * weights * sum(len(row["input_ids"]) for row in rows)
        report(
            data=name,
            sorted=base / by_length,
            tiles=base / tiles,
            flex=base / blocks,
            share_of_matrix_rate=work / min(tiles, blocks) / peak,
        )


if __name__ == "__main__":
    main()
