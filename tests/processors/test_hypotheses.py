"""How the entailment layouts word their hypotheses."""

import pytest

from jev_dataset import JevWarning
from processors import JevProcessor, PackedDecisionModel, Predictor
from processors.methods.entailment.statements import as_statement

from ..support.classifiers import save_classifier
from ..support.oracle import assert_close, encode, logits_of

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return save_classifier("bert", tmp_path_factory.mktemp("nli"))


def choice(criteria):
    return {"state": "It is late.", "questions": {"q": {"type": "choice", "criteria": criteria}}}


def probabilities(predictor, record):
    return list(predictor(record)["answers"]["q"]["probabilities"].values())


@pytest.mark.parametrize(
    "question, statement",
    [
        ("Does the customer want a refund?", "The customer want a refund."),
        ("is this urgent?", "This urgent."),
        ("Are the goods not insured?", "The goods not insured."),
        ("Must the tenant pay?", "The tenant must pay."),
        ("May the tenant's guest stay?", "The tenant's guest may stay."),
        ("Should this be escalated?", "This should be escalated."),
        ("Was it late, as they claim?", "It was late, as they claim."),
        ("In the last message, does she agree?", "In the last message, she agree."),
        ("Do not guess. Is it late? Judge by the date.", "Do not guess. It late. Judge by the date."),
        ("Do read it all\nHas it come?", "Do read it all\nIt come."),
    ],
)
def test_a_question_becomes_a_statement(question, statement):
    assert as_statement(question) == statement


@pytest.mark.parametrize(
    "text",
    [
        "",
        "?",
        "Is ?",
        "Do not trust it.",
        "Late?",
        "Isn't it late?",
        "Island or mainland?",
        "Is it late? Is it lost?",
        "Did Ada Lovelace write it?",
        "Ist das Paket verloren?",
    ],
)
def test_any_other_text_stays(text):
    assert as_statement(text) == text


@pytest.mark.parametrize("names", [("late", "lost"), ("A", "B")])
def test_names_tell_apart_options_with_one_description(names, nli):
    first, second = probabilities(Predictor.from_pretrained(nli), choice(dict.fromkeys(names, "a parcel")))
    assert first != pytest.approx(second, abs=1e-4)


def test_text_that_spells_the_separator_does_not_part_an_option(nli):
    processor = JevProcessor.from_backbone(nli)
    spelt = processor.tokenizer.convert_ids_to_tokens(processor.layout.separator)
    (row,) = encode(processor, [choice({f"a {spelt} b": None, "c": f"d {spelt}"})])
    assert list(row["input_ids"]).count(processor.layout.separator) == 1


def test_a_long_description_is_cut_behind_its_name_and_counted(nli):
    predictor = Predictor.from_pretrained(nli, max_option=12)
    short, long = (probabilities(predictor, choice({"a": "late " * size, "b": None})) for size in (20, 200))
    assert short == pytest.approx(long, abs=1e-6)
    with pytest.warns(JevWarning, match="option"):
        encode(predictor.processor, [choice({"a": "late " * 20, "b": None})])


@pytest.mark.parametrize("name, layout", [("bert", "entailment"), ("bert", "entailment-tree"), ("qwen3", "entailment")])
def test_wherever_an_option_is_cut_the_others_keep_their_logits(name, layout, tmp_path):
    folder = save_classifier(name, tmp_path)
    model = PackedDecisionModel.from_backbone(folder, JevProcessor.from_backbone(folder, option_layout=layout))
    for limit in range(1, 9):
        processor = JevProcessor.from_backbone(folder, option_layout=layout, max_option=limit)
        among = logits_of(model, processor, [choice({"late parcel": "not here", "a": None, "lost card": "gone"})])
        assert_close(among[1], logits_of(model, processor, [choice({"a": None, "b": None})])[0])
        assert among.isfinite().all() and among.all()
