"""Times training and prediction on one core.

`packing` sets packs beside the reference's padded batches, under one backbone, head, optimizer and precision. The
backbone has SmolLM2-135M's layer shape and random weights. Its vocabulary shrinks with its depth, and the ids wrap, so
that the optimizer's share of a step stays that of the whole model.

`hybrids` sets the `shared` path beside `rows`, on four random layers of Qwen3.5's pattern at half its smallest width.

`entailment` sets the two entailment layouts beside `pipeline("zero-shot-classification")`.
"""

import random
from collections import Counter

import torch
import transformers
from transformers import AutoConfig, AutoModel

import jev_dataset
from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, pack
from processors.attention.paths import PerQuestion
from processors.packing import fitting_budget

from . import harness

BATCH = 16
LAYERS = 2  # of SmolLM2-135M's 30
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
HYBRID = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}
INTENTS = ["book a flight", "rent a car", "find a restaurant", "buy a ticket", "reserve a hotel", "play a song"]


def training_sets(data):
    """Return the records of each row. Each shuffled run of 64 in `four-sets` has equal numbers from the four sets."""
    sets = {name: harness.read_shuffled(data, name) for name in harness.SPEED_SETS}
    in_turn = [record for four in zip(*sets.values()) for record in four]
    rng = random.Random(0)
    mixed = [record for run in chunks(in_turn, 64) for record in rng.sample(run, len(run))]
    return {"four-sets": mixed, "nlupp-banking": sets["nlupp-banking"], "jevbench": sets["jevbench"]}


def chunks(items, size=BATCH):
    return [items[start : start + size] for start in range(0, len(items), size)]


def encode(processor, records):
    return processor.encode_dataset(jev_dataset.load(records, split="train"))


def make_model(processor):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": LAYERS, "max_position_embeddings": 8192, "vocab_size": processor.vocab_size}
    backbone = AutoModel.from_config(AutoConfig.for_model("llama", **SMOLLM2, **sizes))
    model = PackedDecisionModel.from_backbone(backbone, processor)
    size = processor.vocab_size * LAYERS // 30
    model.backbone.resize_token_embeddings(size)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: (given[0] % size,))
    model.check_processor = lambda _: None  # the ids wrap, so the vocabulary need not hold them
    return model


class Contest:
    """Holds what all contestants share. A contestant is a function from a batch to its loss."""

    def __init__(self, args):
        self.processor = JevProcessor.from_backbone(args.backbone)
        self.model = make_model(self.processor)
        self.collator = JevCollator(self.processor)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.program = args.reference
        self.encoder = self.program and self.program.Encoder(self.processor.tokenizer)

    def train(self, loss_of, batches):
        for batch in batches:
            loss_of(batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def our_loss(self, packed):
        return self.model(**self.collator([packed])).loss

    def dense_loss(self, input_ids, position_ids, mask, questions):
        """Run the plain backbone under a dense mask, and our head on just the options."""
        output = self.model.backbone(input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False)[0]
        hidden = output.flatten(0, 1)
        width = output.shape[1]
        sizes = [len(question[2]) for question in questions]
        keys = self.model.head.key(hidden[[row * width + end for row, _, ends, *_ in questions for end in ends]])
        queries = self.model.head.query(hidden[[row * width + decide for row, decide, *_ in questions]])
        logits = (keys * queries.repeat_interleave(torch.tensor(sizes), 0)).sum(-1).split(sizes)
        losses = [
            torch.nn.functional.cross_entropy(option_logits / 16, torch.tensor(question[3]))
            for option_logits, question in zip(logits, questions)
        ]
        return torch.stack(losses).mean()

    def reference_loss(self, items):
        return self.dense_loss(**self.program.collate(items, 0))

    def any2jev_seconds(self, records):
        from any2jev import data, packing

        tokenizer = self.processor.tokenizer
        markers = packing.delimiters_from_tokens(tokenizer, list(self.program.MARKERS.values()), False)

        def loss_of(items):
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(item.ids) for item in items], True)
            positions = torch.nn.utils.rnn.pad_sequence([torch.tensor(item.pos) for item in items], True)
            mask = packing.block_mask([item.seg for item in items], ids.shape[1], torch.float32, "cpu")
            questions = [
                (row, *question)
                for row, item in enumerate(items)
                for question in zip(item.decide_idx, item.opt_idx, item.labels)
            ]
            return self.dense_loss(ids, positions, mask, questions)

        items = [packing.encode(tokenizer, markers, *data.materialize(record)) for record in records]
        return harness.seconds(self.train, loss_of, [items])

    def training_against_reference(self, records, packs):
        """Return our seconds, and each contestant's speed as a multiple of the reference's."""
        items = list(map(self.encoder.encode, records))
        by_length = chunks(sorted(items, key=lambda item: len(item["ids"])))
        self.train(self.reference_loss, [items[:BATCH]])  # a warm-up, so that no contestant pays for fresh memory
        turns = [  # taking turns spreads the machine's slow spells evenly
            (
                harness.seconds(self.train, self.reference_loss, [batch]),
                harness.seconds(self.train, self.our_loss, packs[turn :: len(by_length)]),
                harness.seconds(self.train, self.reference_loss, [by_length[turn]]),
            )
            for turn, batch in enumerate(chunks(items))
        ]
        reference, ours, ordered = map(sum, zip(*turns))
        first_batch = turns[0][0]  # the slow baselines run only this one
        alone = [
            self.encoder.encode({**record, "questions": {name: question}})
            for record in records[:BATCH]
            for name, question in record["questions"].items()
        ]
        ratios = {
            "training": reference / ours,
            "sorted_by_length": reference / ordered,
            "sequence_a_question": first_batch / harness.seconds(self.train, self.reference_loss, chunks(alone)),
        }
        if harness.has_peer("any2jev"):
            ratios["any2jev"] = first_batch / self.any2jev_seconds(records[:BATCH])
        return ours, ratios

    @torch.no_grad()
    def reference_predict(self, batches):
        for batch in batches:
            self.reference_loss(list(map(self.encoder.encode, batch)))

    def run(self, pool, count):
        records = pool[:count]
        lengths = [stats["num_tokens"] for stats in encode(self.processor, pool[:1024])["stats"]]
        packs = list(pack(encode(self.processor, records), self.processor, fitting_budget(lengths, 2048)))
        predict = Predictor(self.model, self.processor)
        predict(records[0])
        if self.program:
            training, ratios = self.training_against_reference(records, packs)
            before = harness.seconds(self.reference_predict, chunks(records)[::2])
            prediction = harness.seconds(predict, records)
            after = harness.seconds(self.reference_predict, chunks(records)[1::2])
            figures = {"of_reference": {**ratios, "prediction": (before + after) / prediction}}
        else:
            training = harness.seconds(self.train, self.our_loss, packs)
            prediction = harness.seconds(predict, records)
            figures = {}
        questions = sum(len(record["questions"]) for record in records)
        rates = {"training": questions / training, "prediction": questions / prediction}
        return {"questions": questions, "questions_a_second": rates, **figures}


def packing(args):
    contest = Contest(args)
    for name, pool in training_sets(args.data).items():
        yield {"data": name, **contest.run(pool, args.records)}


def hybrids(args):
    processor = JevProcessor.from_backbone(args.backbone)
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=processor.vocab_size, **HYBRID)
    model = PackedDecisionModel.from_backbone(AutoModel.from_config(config), processor)
    model.get_input_embeddings().requires_grad_(False)
    verdicts = {"shared": model.verdict, "rows": model.verdict._replace(path=PerQuestion(False))}
    assert [verdict.path.name for verdict in verdicts.values()] == list(verdicts)
    encoded = encode(processor, harness.read_shuffled(args.data, "jevbench")[: min(args.records, 6)])
    batches = [JevCollator(processor)([packed]) for packed in pack(encoded, processor, 2048)]

    def step(batch, is_training):
        with torch.set_grad_enabled(is_training):
            loss = model.train(is_training)(**batch).loss
        if is_training:
            loss.backward()
        return loss.item()

    for is_training in (False, True):
        seconds = Counter()
        losses = Counter()
        for batch in batches:
            for path, verdict in verdicts.items():
                model._verdict = verdict
                loss, spent = harness.timed(step, batch, is_training)
                seconds[path] += spent
                losses[path] += loss
        yield {
            "training": is_training,
            "shared_over_rows": seconds["rows"] / seconds["shared"],
            "loss_difference": abs(losses["rows"] - losses["shared"]),
        }


def entailment(args):
    states = [record["state"] for record in harness.read(args.data, "mix", "sgd-train")[: min(args.records, 12)]]
    question = {"type": "choice", "instructions": "Which intent?", "criteria": INTENTS}
    records = [{"state": state, "questions": {"intent": question}} for state in states]
    stock = transformers.pipeline("zero-shot-classification", args.nli, device="cpu")

    def least_seconds(function, *args, **kwargs):
        return min(harness.seconds(function, *args, **kwargs) for _ in range(2))

    template = "Which intent? {}"
    base = min(least_seconds(stock, states, INTENTS, hypothesis_template=template, batch_size=n) for n in (1, 16))
    for layout in ("entailment", "entailment-tree"):
        predict = Predictor.from_pretrained(args.nli, "cpu", option_layout=layout, debias=False)
        yield {"layout": layout, "of_pipeline": base / least_seconds(predict, records)}


def main(argv=None):
    benchmark = harness.Benchmark(__doc__, packing, hybrids, entailment, backbone=harness.TOKENIZER)
    benchmark.add_reference()
    benchmark.add_argument("--nli", default="cross-encoder/nli-MiniLM2-L6-H768", help="default: %(default)s")
    benchmark.add_argument("--records", type=int, default=64)
    return benchmark.run(argv)


if __name__ == "__main__":
    main()
