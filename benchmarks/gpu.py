"""Checks that each attention path is exact on this GPU, and then measures it. It takes under ten minutes.

The rows are random tokens in the shapes of the benchmark's data sets, and the backbone has Qwen3-0.6B's shape, in bf16.
The reference is padded batches under a dense mask, as K2-Type trains. `--cpu` rehearses the script on a tiny model.
"""

import argparse
import random
import time

import torch
from transformers import AutoModel, Qwen3Config

from processors import ByteTokenizer, JevCollator, JevProcessor, PackedDecisionModel
from processors.packing import fill_bins

from .inputs import report

QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
QWEN |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151_936}
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 1000}
# A state's tokens (least, most), its questions, their instructions' tokens, their options, and an option's tokens.
SHAPES = {
    "nlupp-banking": ((4, 24), 48, 10, 2, 1),
    "banking77": ((6, 30), 1, 6, 77, 4),
    "emobank": ((6, 60), 4, 10, 5, 2),
    "jevbench": ((80, 460), 9, 13, 3, 3),
}
ATTENTION = {"mask": "eager", "tiles": "sdpa", "flex": "flex_attention"}
PROCESSOR = JevProcessor(ByteTokenizer())
TOLERANCE = 1e-4
SECONDS = 15  # for each path on each data set


def make_record(shape, draws):
    """Return the ids of a state, and those of each of its questions."""
    state, questions, instructions, options, option = shape
    markers = PROCESSOR.markers

    def text(count):
        return draws.choices(range(97, 123), k=count)

    def question():
        listed = [token for _ in range(options) for token in (markers.option, *text(option), markers.end_option)]
        return [markers.question, *text(instructions), *listed, markers.decide]

    opening = [] if PROCESSOR.bos_token_id is None else [PROCESSOR.bos_token_id]
    return [*opening, markers.state, *text(draws.randint(*state))], [question() for _ in range(questions)]


def as_row(state, questions):
    counts = [question.count(PROCESSOR.markers.option) for question in questions]
    gold = [float(not place) for count in counts for place in range(count)]
    ids = [token for part in (state, *questions) for token in part]
    return {"input_ids": ids, "question_types": [0] * len(questions), "gold": gold}


def on(device, batch):
    return {name: values.to(device) for name, values in batch.items()}


def packed_batches(rows, budget, device, is_static):
    collator = JevCollator(PROCESSOR, pad_to_multiple_of=budget if is_static else 1)
    bins = fill_bins([len(row["input_ids"]) for row in rows], budget)
    packs = [{name: [value for at in members for value in rows[at][name]] for name in rows[0]} for members in bins]
    return [on(device, collator([pack])) for pack in packs]


def padded_batches(rows, budget, device):
    size = max(1, budget // max(len(row["input_ids"]) for row in rows))
    collator = JevCollator(PROCESSOR, return_mask=True)
    return [on(device, collator(rows[start : start + size])) for start in range(0, len(rows), size)]


def make_model(shape, path, device):
    torch.manual_seed(0)
    backbone = AutoModel.from_config(Qwen3Config(**shape), attn_implementation=ATTENTION[path])
    model = PackedDecisionModel.from_backbone(backbone, PROCESSOR).to(device).train()
    assert model.verdict.path.name == path, model.verdict
    return torch.compile(model, dynamic=False) if path == "flex" else model


def outcome(model, batch, with_gradients):
    with torch.set_grad_enabled(with_gradients):
        output = model(**batch)
    gradients = torch.autograd.grad(output.loss, list(model.parameters())) if with_gradients else []
    return torch.cat([output.logits[batch["option_index"] >= 0], *(values.flatten() for values in gradients)])


def check(records, paths, device):
    """Set each path's logits and gradients on one pack, in fp32, against each question asked alone."""
    rows = [as_row(*record) for record in records]
    pack = {name: [value for row in rows for value in row[name]] for name in rows[0]}
    packed = on(device, JevCollator(PROCESSOR, pad_to_multiple_of=128)([pack]))
    alone = [as_row(state, [question]) for state, questions in records for question in questions]
    singles = on(device, JevCollator(PROCESSOR)(alone))
    for path in paths:
        with_gradients = device == "cuda" or path != "flex"  # FlexAttention has no backward pass on a CPU
        wanted = outcome(make_model(TINY, "mask", device), singles, with_gradients)
        error = (outcome(make_model(TINY, path, device), packed, with_gradients) - wanted).abs().max().item()
        report(path=path, error=error)
        assert error < TOLERANCE, f"the {path} path is not exact on this device"
    torch.compiler.reset()


def measure(model, batches, device, trains):
    """Return the real tokens a second after a warm-up, and the peak memory in GiB."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    sizes = [int((batch["last_viewer"] != batch["part_start"]).sum()) for batch in batches]

    def step(batch):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"), torch.set_grad_enabled(trains):
            loss = model(**batch).loss
        if trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    step(batches[0])
    step(batches[0])
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    tokens = 0
    for batch, size in zip(batches, sizes):
        step(batch)
        tokens += size
        if time.perf_counter() - began > SECONDS:
            break
    torch.get_device_module(device).synchronize()
    return tokens / (
        time.perf_counter() - began
    ), torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else None


def matrix_rate(device):
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (256, torch.float32)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    for _ in range(2):  # the first round warms up
        began = time.perf_counter()
        for _ in range(20):
            matrix @ matrix
        torch.get_device_module(device).synchronize()
    return 20 * 2 * size**3 / (time.perf_counter() - began)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--budget", type=int, help="tokens in a step (default: 4096, which needs about 24 GiB)")
    parser.add_argument("--paths", nargs="+", choices=list(ATTENTION), default=list(ATTENTION))
    args = parser.parse_args(argv)
    if not args.cpu and not torch.cuda.is_available():
        parser.error("there is no GPU; --cpu rehearses the script")
    device, shape, count = ("cpu", TINY, 4) if args.cpu else ("cuda", QWEN, 512)
    budget = args.budget or (1024 if args.cpu else 4096)
    draws = random.Random(0)
    check([make_record(record_shape, draws) for record_shape in SHAPES.values()], args.paths, device)
    sets = {name: [as_row(*make_record(SHAPES[name], draws)) for _ in range(count)] for name in ("emobank", "jevbench")}
    peak = matrix_rate(device)
    report(device=torch.cuda.get_device_name() if device == "cuda" else "cpu", matrix_tflops=peak / 1e12)
    base = {}
    for way in ["reference", *args.paths]:
        model = make_model(shape, "tiles" if way == "reference" else way, device)
        weights = sum(parameter.numel() for parameter in model.backbone.layers.parameters())
        trains = device == "cuda" or way != "flex"
        for name, rows in sets.items():
            is_padded = way == "reference"
            batches = (
                padded_batches(rows, budget, device)
                if is_padded
                else packed_batches(rows, budget, device, way == "flex")
            )
            try:
                rate, memory = measure(model, batches, device, trains)
            except torch.OutOfMemoryError:
                report(path=way, data=name, error="out of memory; lower --budget")
                continue
            share = rate * weights * (6 if trains else 2) / peak
            gain = rate / base.setdefault(name, rate) if is_padded or name in base else None
            report(path=way, data=name, tokens_a_second=rate, of_reference=gain, of_matrix_rate=share, peak_gib=memory)
        del model


if __name__ == "__main__":
    main()
