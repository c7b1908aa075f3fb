"""One Banking77 request: the isolated layout in `Predictor`, against a bi-encoder in `Predictor` and as ONNX."""

import tempfile

from . import inputs
from .inputs import read
from .quality import states


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("model", help="a bi-encoder that was trained on Banking77")
    parser.add_argument("--backbone", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    inputs.one_core()
    import numpy as np
    import onnxruntime
    from tokenizers import Tokenizer

    from processors import JevProcessor, PackedDecisionModel, Predictor, export

    from .passes import timed

    records, ours = read(args.data, "banking77", "validation"), Predictor.from_pretrained(args.model)
    processor = JevProcessor.from_backbone(args.backbone)
    isolated = Predictor(PackedDecisionModel.from_backbone(args.backbone, processor), processor)

    def as_onnx(folder, int8):
        inputs.report(int8=int8, **export(ours, folder, int8=int8, data=records).to_dict())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")

        def answer(record):
            ids = np.array([tokenizer.encode(*states([record])).ids])
            return session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})

        return answer

    with tempfile.TemporaryDirectory() as folder:
        ways = {"isolated": isolated, "bi-encoder": ours}
        ways |= {"onnx": as_onnx(f"{folder}/a", False), "int8": as_onnx(f"{folder}/b", True)}
        rounds = [[timed(list, map(way, records[at::100]))[1] for way in ways.values()] for at in range(6)]
    for name, seconds in zip(ways, total := np.mean(rounds[1:], 0) / len(records[::100])):
        inputs.report(way=name, ms=1000 * seconds, times_quicker=total[0] / seconds)


if __name__ == "__main__":
    main()
