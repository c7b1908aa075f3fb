"""How the `entailment` layout words its hypotheses."""

import pytest

from jev_dataset import JevWarning
from processors import JevProcessor, Predictor
from processors.methods.entailment.statements import as_statement

from ..support.classifiers import save_classifier
from ..support.oracle import encode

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


@pytest.mark.parametrize(
    "saved, opened, wording",
    [
        ("entailment", "entailment", "claims"),
        ("entailment", "entailment-tree", "entailment"),
        ("entailment-tree", "entailment", "entailment"),
    ],
)
def test_a_saved_processor_keeps_its_wording_where_the_layout_can_read_it(saved, opened, wording, nli, tmp_path):
    JevProcessor.from_backbone(nli, option_layout=saved).save_pretrained(tmp_path)
    assert JevProcessor.from_pretrained(tmp_path, option_layout=opened).prompt.name == wording
