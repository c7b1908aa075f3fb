"""The speed of a language model's own head, on one core.

The likelihood layout stands beside lm-eval, and beside the pointer head in training. The letters layout stands beside
transformers' `pipeline("decision")`. Each pair alternates, record by record.
"""

import tempfile

from . import inputs
from .language import POINTER, SMALL
from .memory import measure

_WIDE = """
import processors, torch, transformers
config = transformers.LlamaConfig(
    vocab_size=150_000, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
)
processor = processors.JevProcessor(transformers.AutoTokenizer.from_pretrained("{name}"), option_layout="likelihood")
model = processors.PackedDecisionModel.from_backbone(transformers.LlamaForCausalLM(config), processor)
predict = processors.Predictor(model, processor)
def ask(count):
    criteria = [f"option {{number}}" for number in range(count)]
    predict({{"state": "Which one?", "questions": {{"q": {{"type": "choice", "criteria": criteria}}}}}})
"""


def against_lm_eval(data):
    import numpy as np
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    import processors

    from .passes import timed

    ours = processors.Predictor.from_pretrained(SMALL, option_layout="likelihood", debias=False)
    theirs = HFLM(SMALL, device="cpu", dtype="float32", batch_size=4)
    times, error = np.zeros(2), 0.0
    for record in inputs.read(data, "mctest", "validation")[:10]:
        pairs = [
            (f"{record['state']}\n\nQuestion: {question['instructions']}\nAnswer:", f" {option}")
            for question in record["questions"].values()
            for criteria in [question["criteria"]]
            for option in (criteria.values() if isinstance(criteria, dict) else criteria)
        ]
        response, our_seconds = timed(ours, record)
        sums, other = timed(theirs.loglikelihood, [Instance("loglikelihood", {}, pair, 0) for pair in pairs], True)
        odds = np.exp([total / len(theirs.tok_encode(pair[1])) ** 0.5 for (total, _), pair in zip(sums, pairs)])
        wanted = odds.reshape(-1, 4) / odds.reshape(-1, 4).sum(1, keepdims=True)
        our_probabilities = [list(answer["probabilities"].values()) for answer in response["answers"].values()]
        times, error = times + (our_seconds, other), max(error, float(np.abs(wanted - our_probabilities).max()))
    inputs.report(against="lm-eval", seconds=times[0], times_as_fast=times[1] / times[0], largest_difference=error)


def against_pipeline(data):
    import numpy as np
    import transformers

    import processors

    from .passes import timed

    ours, read = processors.Predictor.from_pretrained(SMALL, option_layout="letters"), []
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")
    theirs = transformers.pipeline("decision", model, tokenizer=transformers.AutoTokenizer.from_pretrained(SMALL))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    times, tokens = np.zeros(2), np.zeros(2)
    ours.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    for record in inputs.read(data, "jevbench", "cases")[::24]:
        for side, ask in enumerate((ours, theirs)):
            times[side] += timed(ask, {key: record[key] for key in ("state", "questions")})[1]
            tokens[side] += sum(read)
            read.clear()
    gain, fewer = times[1] / times[0], tokens[1] / tokens[0]
    inputs.report(against="pipeline", seconds=times[0], times_as_fast=gain, token_ratio=fewer, share=gain / fewer)


def against_pointer(data):
    """The time of one epoch, in the order ours, theirs, theirs, ours."""
    import processors

    for name, backbone, count in (("mctest", SMALL, 8), ("emobank", inputs.TOKENIZER, 40)):
        records, times = inputs.read_set(data, name)[:count], [0.0, 0.0]
        for side in (0, 1, 1, 0):
            settings = {"num_train_epochs": 1, "token_budget": 1024, **(POINTER if side else {})}
            with tempfile.TemporaryDirectory() as folder:
                times[side] += processors.train({"train": records}, backbone, folder, **settings).record["seconds"]
        inputs.report(against="pointer", data=name, epoch_time_ratio=times[0] / times[1])


def widest_question(_):
    few, many = (measure(_WIDE.format(name=SMALL), f"ask({count})") for count in (2, 4096))
    inputs.report(options=4096, vocabulary=150_000, seconds=many[1], more_mb=many[2] - few[2])


def main():
    parts = {
        comparison.__name__: comparison
        for comparison in (against_lm_eval, against_pipeline, against_pointer, widest_question)
    }
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    inputs.one_core()
    for name in args.parts:
        parts[name](args.data)


if __name__ == "__main__":
    main()
