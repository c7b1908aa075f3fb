"""Checks and measures training on this GPU. `--cpu` rehearses the script on tiny models.

`exactness` checks each attention path against each question asked alone.

`speed` trains Qwen3-0.6B's shape in bf16, on random tokens in the shapes of the benchmarks' data sets. The reference is
padded batches under a dense mask, as K2-Type trains.

`memory` checks that the most tokens which `train` would put in a step really fit. The backbones have the shapes of real
ones, with random weights, and a tensor takes up the rest of the GPU. It downloads two tokenizers.
"""

import gc
import itertools
import random
import time
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer, Qwen3Config, TrainingArguments

import jev_dataset
from processors import ByteTokenizer, JevCollator, JevProcessor, PackedDecisionModel, add_lora, pack
from processors.methods import method_of
from processors.packing import fill_bins
from processors.training.devices import tokens_that_fit

from . import harness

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
GIB = 1 << 30
STEPS = 4
DEBERTA = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
DEBERTA |= {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
DEBERTA |= {"share_att_key": True, "position_biased_input": False, "norm_rel_ebd": "layer_norm"}
TIED_QWEN = {**QWEN, "tie_word_embeddings": True}
# Each has an architecture, the flag that names its tokenizer, and what differs from the default config.
BACKBONES = {
    "BERT-base": ("bert", "encoder", {"num_labels": 1}),
    "ModernBERT-base": ("modernbert", "encoder", {"num_labels": 1}),
    "DeBERTa-v3-base": ("deberta-v2", "encoder", {**DEBERTA, "num_labels": 1}),
    "Qwen3-0.6B": ("qwen3", "decoder", TIED_QWEN),
    "Qwen3-1.7B": ("qwen3", "decoder", {**TIED_QWEN, "hidden_size": 2048, "intermediate_size": 6144}),
}


class Case(NamedTuple):
    backbone: str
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


def exactness(args):
    """Set each path's logits and gradients on one pack, in fp32, against each question asked alone."""
    device = args.device
    draws = random.Random(0)
    records = [make_record(shape, draws) for shape in SHAPES.values()]
    rows = [as_row(*record) for record in records]
    joined = {name: [value for row in rows for value in row[name]] for name in rows[0]}
    packed = on(device, JevCollator(PROCESSOR, pad_to_multiple_of=128)([joined]))
    alone = [as_row(state, [question]) for state, questions in records for question in questions]
    singles = on(device, JevCollator(PROCESSOR)(alone))
    for path in args.paths:
        with_gradients = can_train(path, device)
        wanted = outcome(make_model(TINY, "mask", device), singles, with_gradients)
        error = (outcome(make_model(TINY, path, device), packed, with_gradients) - wanted).abs().max().item()
        yield {"path": path, "error": error}
        assert error < TOLERANCE, f"the {path} path is not exact on this device"
    torch.compiler.reset()


def can_train(path, device):
    return device == "cuda" or path != "flex"  # FlexAttention has no backward pass on a CPU


def step(model, batch, optimizer):
    """Take a training step, in bf16 on a GPU. With no optimizer, it is only the forward pass."""
    device = batch["input_ids"].device.type
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"), torch.set_grad_enabled(bool(optimizer)):
        loss = model(**batch).loss
    if optimizer:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def make_optimizer(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True)


def clock(device):
    """Return the time, once the device has finished its work."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def reset_peak(device):
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_gib(device, ballast=0):
    return (torch.cuda.max_memory_allocated() - ballast) / GIB if device == "cuda" else None


def token_rate(model, batches, device, trains):
    """Return the real tokens a second, after a warm-up."""
    optimizer = make_optimizer(model) if trains else None
    sizes = [int((batch["last_viewer"] != batch["part_start"]).sum()) for batch in batches]
    reset_peak(device)
    step(model, batches[0], optimizer)
    step(model, batches[0], optimizer)
    began = clock(device)
    tokens = 0
    for batch, size in zip(batches, sizes):
        step(model, batch, optimizer)
        tokens += size
        if time.perf_counter() - began > SECONDS:
            break
    return tokens / (clock(device) - began)


def matrix_rate(device):
    size = 8192 if device == "cuda" else 256
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    for _ in range(2):  # the first round warms up
        began = clock(device)
        for _ in range(20):
            matrix @ matrix
    return 20 * 2 * size**3 / (clock(device) - began)


def speed(args):
    device = args.device
    is_gpu = device == "cuda"
    count = 512 if is_gpu else 2
    budget = args.budget or (4096 if is_gpu else 1024)
    draws = random.Random(0)
    sets = {name: [as_row(*make_record(SHAPES[name], draws)) for _ in range(count)] for name in ("emobank", "jevbench")}
    flops = matrix_rate(device)
    yield {"device": torch.cuda.get_device_name() if is_gpu else "cpu", "matrix_tflops": flops / 1e12}
    reference = {}
    for path in ["reference", *args.paths]:
        model = make_model(QWEN if is_gpu else TINY, "tiles" if path == "reference" else path, device)
        weights = sum(parameter.numel() for parameter in model.backbone.layers.parameters())
        trains = can_train(path, device)
        for name, rows in sets.items():
            if path == "reference":
                batches = padded_batches(rows, budget, device)
            else:
                batches = packed_batches(rows, budget, device, is_static=path == "flex")
            try:
                rate = token_rate(model, batches, device, trains)
            except torch.OutOfMemoryError:
                yield {"path": path, "data": name, "error": "out of memory; lower --budget"}
                continue
            if path == "reference":
                reference[name] = rate
            yield {
                "path": path,
                "data": name,
                "tokens_a_second": rate,
                "of_reference": rate / reference[name] if name in reference else None,
                "of_matrix_rate": rate * weights * (6 if trains else 2) / flops,
                "peak_gib": peak_gib(device),
            }
        del model
    torch.compiler.reset()


def text_records(count):
    """Return records with a state of 20 to 250 words, and two choices of four options each."""
    draws = random.Random(0)
    words = ["the", "a", "of", "bank", "card", "was", "late", "and", "we", "sent", "it", "back", "today", "please"]

    def text(least, most):
        return " ".join(draws.choices(words, k=draws.randint(least, most)))

    def choice():
        options = [f"{number} {text(3, 8)}" for number in range(4)]
        return {"type": "choice", "instructions": text(5, 12), "criteria": options, "label": options[0]}

    return [{"state": text(20, 250), "questions": {"first": choice(), "second": choice()}} for _ in range(count)]


def model_of(case, args):
    architecture, flag, shape = BACKBONES[case.backbone]
    tokenizer = AutoTokenizer.from_pretrained(getattr(args, flag))
    if args.device == "cpu":
        shape = {**shape, **TINY, "vocab_size": len(tokenizer), "pad_token_id": 0}
    config = AutoConfig.for_model(architecture, **shape)
    with harness.scratch() as folder:
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        processor = JevProcessor.from_backbone(folder, option_layout=case.layout)
    with torch.device(args.device):
        backbone = method_of(case.layout).readout_class().auto_class.from_config(config)
    model = PackedDecisionModel.from_backbone(backbone, processor).to(args.device)
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.lora_rank:
        model = add_lora(model, processor, case.lora_rank)
    return model.train(), processor


def fullest_steps(case, records, args):
    model, processor = model_of(case, args)
    budget = 600
    if args.device == "cuda":
        torch.cuda.empty_cache()
        with harness.scratch() as folder:
            settings = {"bf16": True, "per_device_train_batch_size": 1, "gradient_checkpointing": case.checkpointing}
            budget = tokens_that_fit(model, TrainingArguments(str(folder), **settings))
    packs = pack(processor.encode_dataset(records), processor, budget)
    batches = [on(args.device, JevCollator(processor)([packed])) for packed in itertools.islice(packs, STEPS + 1)]
    optimizer = make_optimizer(model)
    ends = []
    try:
        for batch in batches:
            step(model, batch, optimizer)
            ends.append(clock(args.device))
    except torch.OutOfMemoryError:
        return {"budget": budget, "error": "out of memory"}
    tokens = sum(batch["input_ids"].numel() for batch in batches[1:])
    return {"budget": budget, "tokens_a_second": tokens / (ends[-1] - ends[0])}


def memory(args):
    is_gpu = args.device == "cuda"
    records = jev_dataset.load(text_records(800 if is_gpu else 5), split="train")
    reset_peak(args.device)
    spare = max(0, torch.cuda.mem_get_info()[0] - int(args.free * GIB)) if is_gpu else 0
    ballast = torch.empty(spare, dtype=torch.uint8, device=args.device)
    for case in CASES:
        reset_peak(args.device)
        figures = fullest_steps(case, records, args)
        yield {**case._asdict(), **figures, "peak_gib": peak_gib(args.device, len(ballast))}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, exactness, speed, memory, needs_data=False)
    benchmark.add_argument("--cpu", dest="device", action="store_const", const="cpu", default="cuda")
    benchmark.add_subset("--paths", ATTENTION)
    benchmark.add_argument("--budget", type=int, help="tokens in a step of `speed` (default: 4096, for about 24 GiB)")
    benchmark.add_argument("--free", type=float, default=16, help="GiB of the GPU that `memory` leaves to train in")
    benchmark.add_argument("--encoder", default=harness.ENCODER, help="whose tokenizer the encoders have")
    benchmark.add_argument("--decoder", default=harness.TOKENIZER, help="whose tokenizer the decoders have")
    if benchmark.parse_args(argv).device == "cuda" and not torch.cuda.is_available():
        benchmark.error("there is no GPU; --cpu rehearses the script")
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
