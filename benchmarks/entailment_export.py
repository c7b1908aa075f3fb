"""An entailment model on torch, as ONNX and in int8: CPU time on one core, and accuracy on tasks of the mix."""

import gzip
import json
import random
import time
import warnings
from pathlib import Path

from . import inputs

TASKS = ["snips", "hwu64", "goemotions", "clickbait", "counterfactual-nli"]
TASKS += ["fever-symmetric", "copa", "poem-sentiment", "creak", "med"]


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("folder", type=Path, help="where the two exports are kept between runs")
    parser.add_argument("--model", default="MoritzLaurer/deberta-v3-base-zeroshot-v2.0")
    parser.add_argument("--layout", default="entailment")
    parser.add_argument("--timed", type=int, default=4, help="records of each task")
    parser.add_argument("--scored", type=int, default=100, help="records of each task")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    inputs.one_core()
    warnings.simplefilter("ignore")
    from processors import Predictor, evaluate, export

    ways = {"torch": Predictor.from_pretrained(args.model, "cpu", option_layout=args.layout)}
    for name in ("onnx", "int8"):
        if not (args.folder / name).exists():
            inputs.report(**export(ways["torch"], args.folder / name, int8=name == "int8").to_dict())
        ways[name] = Predictor.from_pretrained(args.folder / name)
    tasks = []
    for task in TASKS:
        with gzip.open(args.data / "mix" / f"{task}.jsonl.gz") as file:
            tasks.append(random.Random(args.seed).sample(list(map(json.loads, file)), max(args.timed, args.scored)))

    records = [record for task in tasks for record in task[: args.timed]]
    unbiased = {name: way.with_debias(False) for name, way in ways.items()}  # the bias is measured only once
    for mode, parts in {"request": [[record] for record in records], "batch": [records]}.items() if records else ():
        seconds = dict.fromkeys(ways, 0.0)
        for part in parts:
            for name, way in unbiased.items():
                began = time.process_time()
                way(part)
                seconds[name] += time.process_time() - began
        gains = {f"{name}_times_quicker": seconds["torch"] / seconds[name] for name in ("onnx", "int8")}
        inputs.report(mode=mode, torch_ms=1000 * seconds["torch"] / len(records), **gains)

    if scored := [record for task in tasks for record in task[: args.scored]]:
        changes = args.folder / "changes.jsonl"
        result = evaluate(ways["int8"], scored, compare=ways["onnx"], changes=changes, resamples=1000, reorder=0)
        gain = {"gain": result.difference.values["accuracy"], "interval": result.difference.intervals["accuracy"]}
        inputs.report(records=len(scored), int8=result.accuracy, **gain, changed=len(changes.read_text().splitlines()))


if __name__ == "__main__":
    main()
