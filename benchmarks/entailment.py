"""The time of pairs beside `pipeline("zero-shot-classification")`, and of the tree beside pairs, on one core."""

import gzip
import json
import time
import warnings

from . import inputs

INSTRUCTIONS = "Which intent?"


def timed(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--model", default="cross-encoder/nli-MiniLM2-L6-H768")
    parser.add_argument("--states", type=int, default=32)
    args = parser.parse_args()
    inputs.one_core()
    warnings.simplefilter("ignore")
    from transformers import pipeline

    from processors import Predictor

    with gzip.open(args.data / "mix" / "sgd-train.jsonl.gz") as file:
        states = [json.loads(line)["state"] for line in file][: args.states]
    options = ["book a flight", "rent a car", "find a restaurant", "buy a ticket", "reserve a hotel", "play a song"]
    question = {"type": "choice", "instructions": INSTRUCTIONS, "criteria": options}
    records = [{"state": state, "questions": {"intent": question}} for state in states]
    stock = pipeline("zero-shot-classification", args.model, device="cpu")
    pairs, tree = (
        Predictor.from_pretrained(args.model, "cpu", option_layout=layout, debias=False)
        for layout in ("entailment", "entailment-tree")
    )
    runs = {
        "pipeline": lambda: stock(states, options, hypothesis_template=INSTRUCTIONS + " {}"),
        "pipeline_batched": lambda: stock(states, options, hypothesis_template=INSTRUCTIONS + " {}", batch_size=16),
        "pairs": lambda: pairs(records),
        "tree": lambda: tree(records),
    }
    seconds = {name: min(timed(run) for _ in range(2)) for name, run in runs.items()}
    texts = [(state, f"{INSTRUCTIONS} {option}") for state in states for option in options]
    pair_tokens = sum(len(stock.tokenizer(*pair)["input_ids"]) for pair in texts)
    tokens = pair_tokens / sum(response["usage"]["input_tokens"] for response in tree(records))
    gain = seconds["pairs"] / seconds["tree"]
    speed = min(seconds["pipeline"], seconds["pipeline_batched"]) / seconds["pairs"]
    inputs.report(**seconds, pairs_over_pipeline=speed, token_ratio=tokens, tree_over_pairs=gain, share=gain / tokens)


if __name__ == "__main__":
    main()
