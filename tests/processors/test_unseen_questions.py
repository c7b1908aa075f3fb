"""New questions: the bias comes out, several models answer as one, and training is set beside its backbone."""

import numpy as np
import pytest
from scipy.stats import binomtest

import jev_dataset
import processors
from jev_dataset import JevWarning
from jev_dataset.example import example_records
from processors import Predictor
from processors.scorers.unlearnt import NEUTRAL_STATES

from ..support.classifiers import save_classifier
from ..support.records import read, write
from ..support.sentences import save_sentence_encoder

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
RECORDS = example_records()["train"][:12]
NEW = {"state": "It came broken.", "questions": {"new": {"type": "choice", "criteria": ["torn", "late", "fine"]}}}


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return save_classifier("bert", tmp_path_factory.mktemp("models") / "nli")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("models"))[0]


def logits(predictor, records):
    return predictor.logits(jev_dataset.load(records, split="train").with_format("arrow")[:]).values


def shares(predictor, record=NEW):
    return np.array(list(predictor(record)["answers"]["new"]["probabilities"].values()))


@pytest.mark.parametrize(
    "layout, bare, described, level, noul",
    [("entailment", 0.3, 0.3, 0.6, 0.5), ("likelihood", 0, 0.9, 0.9, 0.9)],
)
def test_the_scores_on_neutral_states_are_subtracted_once(
    layout, bare, described, level, noul, nli, language_model, monkeypatch
):
    predictor = Predictor.from_pretrained(language_model if layout == "likelihood" else nli, option_layout=layout)
    raw = predictor.with_debias(False)
    questions = {
        "described": {"type": "choice", "criteria": {"billing": "Charges", "other": None}},
        "counted": {"type": "choice", "criteria": {"A": "the garden", "B": "the bed"}},
        "blank": {"type": "choice", "criteria": {"red": "", "blue": ""}},
        "score": {"type": "score", "criteria": ["calm", "furious"]},
        "noul": {"type": "noul", "instructions": "It is late."},
    }
    records = [{"state": "You billed me twice.", "questions": questions}, NEW]
    share = np.repeat([described, bare, bare, level, noul, bare], [2, 2, 2, 2, 2, 3])
    neutral = [logits(raw, [{**record, "state": state} for record in records]) for state in NEUTRAL_STATES]
    wanted = logits(raw, records) - share * np.mean(neutral, 0)
    assert np.abs(np.mean(neutral, 0)).max() > 0.1
    assert logits(predictor, records) == pytest.approx(wanted, abs=1e-4)
    calls = []
    score = predictor.scorer.score
    monkeypatch.setattr(predictor.scorer, "score", lambda table, *rest: calls.append(len(table)) or score(table, *rest))
    assert logits(predictor, [NEW]) == pytest.approx(wanted[-3:], abs=1e-4) and calls == [1]


def test_only_a_question_that_was_not_learnt_is_debiased(nli, tmp_path):
    predictor = processors.train(RECORDS, nli, tmp_path, max_steps=1).predictor
    raw = Predictor.from_pretrained(tmp_path, debias=False)
    assert logits(predictor, RECORDS) == pytest.approx(logits(raw, RECORDS), abs=1e-5)
    assert np.abs(logits(predictor, [NEW]) - logits(raw, [NEW])).max() > 0.01


@pytest.mark.parametrize("shared", [1200, 3])
def test_a_general_model_debiases_new_questions_unless_its_own_did_not_repeat(shared, nli, tmp_path, recwarn):
    wordings = [f"Is it {number}?" for number in range(1100)] + ["Is it late?"] * shared
    records = [
        {"state": f"Order {number}", "questions": {"q": {"type": "noul", "instructions": wording, "label": True}}}
        for number, wording in enumerate(wordings)
    ]
    processors.train({"train": records}, nli, tmp_path, max_steps=1)
    predictor = Predictor.from_pretrained(tmp_path)
    raw = Predictor.from_pretrained(tmp_path, debias=False)
    assert logits(predictor, records[-1:]) == pytest.approx(logits(raw, records[-1:]), abs=1e-5)
    assert (np.abs(logits(predictor, [NEW]) - logits(raw, [NEW])).max() > 0.01) == (shared == 1200)
    assert not any("was not trained on the question" in str(warning.message) for warning in recwarn)
    assert not any("Is it 7?" in path.read_text() for path in tmp_path.glob("*.json"))


@pytest.mark.parametrize("several", [False, True])
def test_thresholds_hold_only_as_they_were_measured(several, nli, encoder, tmp_path):
    model = [nli, encoder] if several else nli
    processors.calibrate(model, example_records()["validation"], error_rate=0.9, output=tmp_path / "out", debias=False)
    for path in tmp_path.rglob("_jev_trained_on.json"):  # as in a published copy
        path.unlink()
    stored = Predictor.from_pretrained(tmp_path / "out")
    assert logits(stored, [NEW]) == pytest.approx(logits(Predictor.from_pretrained(model, debias=False), [NEW]))
    assert not all(answer["needs_review"] for response in stored(RECORDS) for answer in response["answers"].values())
    with pytest.warns(JevWarning, match="thresholds were measured with"):
        other = Predictor.from_pretrained(tmp_path / "out", debias=True)
    assert all(answer["needs_review"] for response in other(RECORDS) for answer in response["answers"].values())


def test_a_list_of_models_multiplies_their_probabilities(nli, encoder, language_model, trained, cli):
    members = [Predictor.from_pretrained(name) for name in (nli, encoder, trained)]
    members.append(Predictor.from_pretrained(language_model, option_layout="likelihood"))
    product = np.prod(list(map(shares, members)), 0)
    together = Predictor.from_pretrained([nli, encoder, trained, language_model], option_layout="likelihood")
    assert shares(together) == pytest.approx(product / product.sum(), abs=1e-5)
    assert len(together.trained_on) == len(members[2].trained_on) > 0

    write("new.jsonl", [NEW])
    cli("label", f"{nli}+{encoder}", "new.jsonl", "-o", "taught.jsonl")
    taught = read("taught.jsonl")[0]["questions"]["new"]["teacher"]
    assert list(taught.values()) == pytest.approx(shares(Predictor.from_pretrained(members[:2])), abs=1e-4)
    by_name, loaded = (processors.evaluate(pair, RECORDS, resamples=0).nll for pair in ([nli, encoder], members[:2]))
    assert by_name == pytest.approx(loaded)
    with pytest.raises(ValueError, match="single model"):
        processors.rename([trained, nli], {"team": {"billing": "money"}}, "renamed")


def test_an_untrained_encoder_has_little_say_in_a_noul(nli, encoder, tmp_path):
    record = {"state": "It came broken.", "questions": {"new": {"type": "noul", "instructions": "It came broken."}}}
    untrained = Predictor.from_pretrained(encoder)
    untrained.save_pretrained(tmp_path)

    def log_odds(model):
        probability = Predictor.from_pretrained(model)(record)["answers"]["new"]["noul"]
        return np.log(probability / (1 - probability))

    (raw,) = np.diff(logits(untrained, [record]))
    assert raw > 5 and log_odds(encoder) == pytest.approx(raw / 20, abs=1e-4) == log_odds(tmp_path)
    assert log_odds([nli, encoder]) == pytest.approx(log_odds(nli) + raw / 20, abs=1e-4)


def test_evaluate_gives_the_mean_over_sources(trained):
    records = [{**record, "source": "a" if number else "b"} for number, record in enumerate(RECORDS)]
    summary = processors.evaluate(trained, records, resamples=0).to_dict()
    wanted = np.mean([group["nll"] for group in summary["by"]["source"].values()])
    assert summary["mean_over_sources"]["nll"] == pytest.approx(wanted) != summary["nll"]


def shares_of(model, records):
    predictor = Predictor.from_pretrained(model)
    return np.array([shares(predictor, {**NEW, "state": record["state"]}) for record in records])


@pytest.mark.parametrize("kind, sizes", [("nli", [1]), ("nli", [15, 5]), ("encoder", [20])])
def test_the_trained_model_is_saved_and_shown_beside_its_backbone(kind, sizes, request, tmp_path):
    backbone, states = request.getfixturevalue(kind), example_records()["test"][: sum(sizes)]
    question, sources = NEW["questions"]["new"], np.repeat(["a", "b"][: len(sizes)], sizes).tolist()
    held_out = [  # the backbone has each of them right
        {"state": record["state"], "source": source, "questions": {"new": {**question, "label": label}}}
        for record, source, label in zip(
            states, sources, np.take(question["criteria"], shares_of(backbone, states).argmax(1)).tolist()
        )
    ]
    other = question["criteria"][shares_of(backbone, states[:1]).argmin()]
    training = [{"state": record["state"], "questions": {"new": {**question, "label": other}}} for record in RECORDS]
    settings = {"max_steps": 4, "learning_rate": 1e-2, "save_strategy": "no"}
    run = processors.train({"train": training, "validation": held_out}, backbone, tmp_path, **settings)
    untrained, trained = run.record["held_out"]["untrained"], run.record["held_out"]["trained"]
    wanted = processors.evaluate(tmp_path, held_out, resamples=0).summary["mean_over_sources"]["accuracy"]
    assert trained["accuracy"] == wanted < untrained["accuracy"] == 1
    assert len(run.predictor.trained_on) and not [path for path in tmp_path.iterdir() if path.is_dir()]
    size = sizes[0]  # two sources of 15 and 5 records are as sure as one of 15
    for figures in (untrained, trained):
        low, high = figures["intervals"]["accuracy"]
        assert low <= figures["accuracy"] <= high and f"{low:.3f} to {high:.3f}" in repr(run)
        assert ("nll" in figures["intervals"]) == (size > 1)
    assert untrained["intervals"]["accuracy"] == pytest.approx(binomtest(size, size).proportion_ci(method="wilson"))


def test_a_list_of_models_may_be_written_with_a_plus(nli, encoder, cli):
    both = f"{nli}+{encoder}"
    assert shares(Predictor.from_pretrained(both)) == pytest.approx(shares(Predictor.from_pretrained([nli, encoder])))
    assert processors.evaluate(both, RECORDS, resamples=0).nll == processors.evaluate([nli, encoder], RECORDS).nll
    with pytest.raises(ValueError, match="several models as one"):
        processors.export(both, "out")
    assert "several models as one" in cli("export", both, "-o", "out", status=1).err
