"""A bi-encoder's prediction, against its encoder on the states alone.

python -m benchmarks.latency MODEL RECORDS
"""

import argparse
import itertools
from dataclasses import replace

import torch

import jev_dataset
from processors import Predictor
from processors.encoding.prompts import render

from .passes import PlainEncoder, timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("records")
    parser.add_argument("--backbone", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    torch.set_num_threads(1)
    records = list(map(jev_dataset.to_record, jev_dataset.load(args.records, split="train")))[:1000]
    states = [render(record["state"]) for record in records]
    predict, plain = Predictor.from_pretrained(args.model), PlainEncoder(args.backbone)
    predict(records[0]), predict(records[:64]), plain(states[:64])
    single = [(timed(predict, record)[1], timed(plain, [state])[1]) for record, state in zip(records[:300], states)]
    ours, theirs = torch.tensor(single).mean(0).tolist()
    print(f"one request: {1000 * ours:.1f} ms, {ours / theirs:.2f} times the encoder's")
    if (policy := predict.policy).familiarity:
        plain_policy, times = replace(policy, familiarity=None), torch.zeros(2)
        for record, side in itertools.product(records[:300], (0, 1, 1, 0)):
            predict.policy = (policy, plain_policy)[side]
            times[side] += timed(predict, record)[1]
        predict.policy = policy
        print(f"familiarity, with {len(policy.familiarity.counts)} centroids, adds {times[0] / times[1] - 1:.1%}")
    rounds = [(timed(predict, records)[1], timed(plain, states)[1]) for _ in range(3)]
    ours, theirs = torch.tensor(rounds).mean(0).tolist()
    print(f"a batch: {len(records) / ours:.0f} records a second, {theirs / ours:.2f} times the encoder's rate")


if __name__ == "__main__":
    main()
