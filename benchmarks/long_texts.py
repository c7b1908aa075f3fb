"""The cost of the passages layout with MiniLM, on one state with 17 questions. Each row is a process of its own.

The unit is the plain encoder on the same passages. The state is ContractNLI's contracts, end to end.
"""

from . import inputs
from .memory import measure

_SETUP = """
import pathlib, warnings, torch, jev_dataset, processors
from benchmarks import inputs, passes
warnings.simplefilter("ignore")
records = inputs.read(pathlib.Path({data!r}), "contract-nli", "train")
predict, plain = processors.Predictor.from_pretrained(inputs.ENCODER), passes.PlainEncoder(inputs.ENCODER)
text = "\\n".join(record["state"] for record in records)
end = plain.tokenizer(text, return_offsets_mapping=True, verbose=False)["offset_mapping"][{tokens}][1]
record = {{"state": text[:end], "questions": records[0]["questions"]}}
data = jev_dataset.load([record])["train"]
passages = [each.text for each in predict.processor.assemble(data.with_format("arrow")[:]).passages[0]]
batch = processors.JevCollator(predict.processor)(list(predict.processor.encode_dataset(data)))
predict({{**record, "state": "Hello"}}), plain(["Hello"])
"""
_WORK = {
    "encoder": "plain(passages)",
    "prediction": "predict(record)",
    "step": "predict.model.train()(**batch).loss.backward()",
}


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2_000, 20_000, 200_000])
    args = parser.parse_args()
    inputs.one_core()
    for tokens in args.tokens:
        setup, times = _SETUP.format(data=str(args.data), tokens=tokens), max(1, 20_000 // tokens)
        measurements = {name: measure(setup, f"for _ in range({times}): {work}") for name, work in _WORK.items()}
        for name, (_, seconds, peak) in measurements.items():
            inputs.report(
                tokens=tokens,
                work=name,
                seconds=seconds / times,
                ratio=seconds / measurements["encoder"][1],
                peak_mb=peak,
            )


if __name__ == "__main__":
    main()
