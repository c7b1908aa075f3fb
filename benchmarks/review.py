"""With 5% of Banking77's labels flipped: the share of flips among as many top suspects, ours beside cleanlab's."""

import random

from . import inputs
from .inputs import read
from .quality import states


def main():
    parser = inputs.parser(__doc__, reference=None)
    parser.add_argument("--backbone", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    inputs.one_core()
    import numpy as np
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    import processors

    from .passes import PlainEncoder, timed

    records, rng = read(args.data, "banking77", "train"), random.Random(args.seed)
    asked = [record["questions"]["intent"] for record in records]
    intents, flipped = list(asked[0]["criteria"]), set(rng.sample(range(len(records)), len(records) // 20))
    for number in sorted(flipped):
        asked[number]["label"] = rng.choice([intent for intent in intents if intent != asked[number]["label"]])

    def report(method, ranked, seconds):
        inputs.report(method=method, share=len(flipped & set(ranked[: len(flipped)])) / len(flipped), seconds=seconds)

    suspects, seconds = timed(
        processors.review, [{**record, "id": n} for n, record in enumerate(records)], args.backbone
    )
    report("review", [row["id"] for row in suspects.rows], seconds)
    vectors, embedding = timed(PlainEncoder(args.backbone), states(records))
    labels = np.array([intents.index(question["label"]) for question in asked])
    for c in (1, 10, 30):
        model = LogisticRegression(C=c, max_iter=300)
        shares, seconds = timed(cross_val_predict, model, vectors.numpy(), labels, cv=5, method="predict_proba")
        report(f"cleanlab, C={c}", get_label_quality_scores(labels, shares).argsort().tolist(), embedding + seconds)


if __name__ == "__main__":
    main()
