"""`predict` and `evaluate` throughput, and one request's latency, with SmolLM2-135M's layer shape on one core."""

import time

from . import inputs
from .training import Race, chunks, count_questions


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(race, name, records):
    import jev_dataset
    from processors import Predictor
    from processors.artifacts.frequencies import count_labels
    from processors.evaluation.scoring import score_model
    from processors.evaluation.summary import SummaryOptions, summarise

    predictor, data = Predictor(race.model, race.processor), jev_dataset.load(records, split="train")
    predictor(records[0])
    base = race.seconds(
        chunks(records), lambda batch: race.reference_loss(list(map(race.encoder.encode, batch))), False
    )
    singly = [
        {**record, "questions": {key: question}}
        for record in records[:4]
        for key, question in record["questions"].items()
    ]
    together = seconds(lambda: [predictor(record) for record in records[:4]])
    inputs.report(
        data=name,
        reference_questions_per_s=count_questions(records) / base,
        predict=base / seconds(lambda: predictor(records)),
        evaluate=base
        / seconds(lambda: summarise(*score_model(predictor, data, count_labels([data])), SummaryOptions())),
        request_ms=together / 4 * 1000,
        one_at_a_time_over_together=seconds(lambda: list(map(predictor, singly))) / together,
    )


def main():
    parser = inputs.parser(__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--records", type=int, default=128)
    args = parser.parse_args()
    inputs.one_core()
    race = Race(inputs.load_program(args.reference), args.layers)
    race.model.check_processor = lambda _: None  # ids wrap
    for name, records in inputs.training_sets(args.data).items():
        measure(race, name, records[: args.records])


if __name__ == "__main__":
    main()
