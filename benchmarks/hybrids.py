"""The `shared` path against `rows`, beside the ratio of their token counts.

The backbone is random: four layers of Qwen3.5's pattern, at half the width of its 0.8B model.
"""

import warnings

from . import inputs

SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}


def long_state(records, tokenizer):
    text = " ".join(str(record["state"]) for record in records)
    asked = [question for record in records for question in record["questions"].values()]
    short = [question for question in asked if len(str(question)) < 400][:16]
    return [
        {
            "state": tokenizer.decode(tokenizer.encode(text[:9000])[:1000]),
            "questions": dict(zip("abcdefghijklmnop", short)),
        }
    ]


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--records", type=int, default=6, help="of jevbench")
    args = parser.parse_args()
    inputs.one_core()
    warnings.simplefilter("ignore")
    import torch
    from transformers import AutoConfig, AutoModel

    import jev_dataset
    from processors import JevCollator, JevProcessor, PackedDecisionModel, pack
    from processors.attention.masks import structure_of
    from processors.attention.paths import PerQuestion
    from processors.attention.per_question import find_questions

    from .passes import timed

    processor, jevbench = JevProcessor.from_backbone(inputs.TOKENIZER), inputs.read_set(args.data, "jevbench")
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=processor.vocab_size, **SHAPE)
    model = PackedDecisionModel.from_backbone(AutoModel.from_config(config), processor)
    model.get_input_embeddings().requires_grad_(False)
    paths = {"shared": model.verdict, "rows": model.verdict._replace(path=PerQuestion(False))}
    assert paths["shared"].path.name == "shared"

    def step(batch, training):
        with torch.set_grad_enabled(training):
            loss = model.train(training)(**batch).loss
        return training and loss.backward()

    sets = {"jevbench": jevbench[: args.records], "a long state": long_state(jevbench, processor.tokenizer)}
    for name, records in sets.items():
        packs = pack(processor.encode_dataset(jev_dataset.load(records, split="train")), processor, 2048)
        batches = [JevCollator(processor)([packed]) for packed in packs]
        rule = ("part_start", "last_viewer", "decide_index", "position_ids")
        asked = [q for batch in batches for q in find_questions(structure_of(*map(batch.get, rule), False))]
        tokens = sum(question.length for question in asked) / sum(batch["input_ids"].numel() for batch in batches)
        for training in (False, True):
            seconds = dict.fromkeys(paths, 0.0)
            for batch in batches * (1 if training or len(batches) > 1 else 3):
                for path, model._verdict in paths.items():
                    seconds[path] += timed(step, batch, training)[1]
            gain = seconds["rows"] / seconds["shared"]
            inputs.report(data=name, training=training, tokens=tokens, gain=gain, share=gain / tokens, **seconds)


if __name__ == "__main__":
    main()
