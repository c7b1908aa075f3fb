"""Training throughput on one CPU core, under one backbone, head, optimizer and precision.

The backbone has SmolLM2-135M's layer shape and random weights. Its vocabulary shrinks with its depth (ids wrap), so
that the optimizer's share of a step stays that of the whole model.
"""

import time

from . import inputs

BATCH = 16


def make_model(processor, layers):
    import torch
    from transformers import AutoModel, LlamaConfig

    from processors import PackedDecisionModel

    torch.manual_seed(0)
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(
        **shape, num_hidden_layers=layers, max_position_embeddings=8192, vocab_size=processor.vocab_size
    )
    model = PackedDecisionModel.from_backbone(AutoModel.from_config(config), processor)
    size = processor.vocab_size * layers // 30
    model.backbone.resize_token_embeddings(size)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: (given[0] % size,))
    return model


def dense_loss(model, input_ids, position_ids, mask, questions):
    """The baselines' step: the plain backbone under a dense mask, and the same head on just the options."""
    import torch

    hidden = model.backbone(input_ids=input_ids, position_ids=position_ids, attention_mask=mask, use_cache=False)[0]
    width, sizes = hidden.shape[1], [len(question[2]) for question in questions]
    keys = model.head.key(hidden.flatten(0, 1)[[row * width + end for row, _, ends, *_ in questions for end in ends]])
    queries = model.head.query(hidden.flatten(0, 1)[[row * width + decide for row, decide, *_ in questions]])
    logits = (keys * queries.repeat_interleave(torch.tensor(sizes), 0)).sum(-1).split(sizes)
    return torch.stack(
        [
            torch.nn.functional.cross_entropy(option_logits / 16, torch.tensor(question[3]))
            for option_logits, question in zip(logits, questions)
        ]
    ).mean()


def chunks(items):
    return [items[start : start + BATCH] for start in range(0, len(items), BATCH)]


def count_questions(records):
    return sum(len(record["questions"]) for record in records)


class Race:
    def __init__(self, program, layers):
        import torch

        from processors import JevCollator, JevProcessor

        self.program, self.processor = program, JevProcessor.from_backbone(inputs.TOKENIZER)
        self.model, self.collator = make_model(self.processor, layers), JevCollator(self.processor)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.encoder = program.Encoder(self.processor.tokenizer)

    def seconds(self, batches, loss_of, train=True):
        import torch

        start = time.process_time()
        for batch in batches:
            with torch.set_grad_enabled(train):
                loss = loss_of(batch)
            if train:
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        return time.process_time() - start

    def reference_loss(self, items):
        return dense_loss(self.model, **self.program.collate(items, 0))

    def our_loss(self, row):
        return self.model(**self.collator([row])).loss

    def peer_rate(self, records):
        import torch
        from any2jev import data, packing

        marks = packing.delimiters_from_tokens(self.processor.tokenizer, list(self.program.MARKERS.values()), False)

        def loss_of(packs):
            ids, positions = (
                torch.nn.utils.rnn.pad_sequence([torch.tensor(getattr(p, name)) for p in packs], True)
                for name in ("ids", "pos")
            )
            mask = packing.block_mask([p.seg for p in packs], ids.shape[1], torch.float32, "cpu")
            asked = [
                (row, *question) for row, p in enumerate(packs) for question in zip(p.decide_idx, p.opt_idx, p.labels)
            ]
            return dense_loss(self.model, ids, positions, mask, asked)

        packs = [packing.encode(self.processor.tokenizer, marks, *data.materialize(record)) for record in records]
        return count_questions(records) / self.seconds(chunks(packs), loss_of)

    def encode(self, records):
        import jev_dataset

        return self.processor.encode_dataset(jev_dataset.load(records))["train"]

    def alone(self, records):
        return [
            self.encoder.encode({**record, "questions": {name: question}})
            for record in records
            for name, question in record["questions"].items()
        ]

    def train(self, name, pool, count):
        from processors import pack
        from processors.packing import fitting_budget, fullness

        records, lengths = pool[:count], [stats["num_tokens"] for stats in self.encode(pool)["stats"]]
        budgets = {device: fitting_budget(lengths[:1024], most) for device, most in (("cpu", 2048), ("gpu", 16384))}
        rows, items = (
            list(pack(self.encode(records), self.processor, budgets["cpu"])),
            list(map(self.encoder.encode, records)),
        )
        shuffled, ordered = chunks(items), chunks(sorted(items, key=lambda item: len(item["ids"])))
        self.seconds(shuffled[:1], self.reference_loss)  # a warm-up, so that no contestant pays for fresh memory
        turns = [  # taking turns spreads the machine's slow spells evenly
            (
                self.seconds([batch], self.reference_loss),
                self.seconds(rows[turn :: len(shuffled)], self.our_loss),
                self.seconds([ordered[turn]], self.reference_loss),
            )
            for turn, batch in enumerate(shuffled)
        ]
        base, ours, by_length = map(sum, zip(*turns))
        first_rate = count_questions(records[:BATCH]) / turns[0][0]  # the slow baselines run the first batch only
        collating = self.seconds(rows, lambda row: self.collator([row]), train=False)
        rate, alone = count_questions(records) / base, self.alone(records[:BATCH])
        inputs.report(
            data=name,
            reference_questions_per_s=rate,
            ours=base / ours,
            sorted=base / by_length,
            ours_over_sorted=by_length / ours,
            any2jev=self.peer_rate(records[:BATCH]) / first_rate,
            row_per_question=len(alone) / self.seconds(chunks(alone), self.reference_loss) / first_rate,
            collator_share=collating / ours,
            **{f"{device}_budget": budget for device, budget in budgets.items()},
            **{f"{device}_fullness": fullness(lengths, budget) for device, budget in budgets.items()},
        )


def main():
    parser = inputs.parser(__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--records", type=int, default=128)
    parser.add_argument("--sets", nargs="+", default=("mix", "nlupp-banking", "jevbench"))
    args = parser.parse_args()
    inputs.one_core()
    race = Race(inputs.load_program(args.reference), args.layers)
    sets = inputs.training_sets(args.data)
    for name in args.sets:
        race.train(name, sets[name], args.records)


if __name__ == "__main__":
    main()
