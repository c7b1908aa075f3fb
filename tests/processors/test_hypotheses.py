"""How the entailment layouts word their hypotheses."""

import warnings

import pytest
from transformers import pipeline

from jev_dataset import JevWarning
from processors import JevProcessor, PackedDecisionModel, Predictor
from processors.encoding.layout import merely_count
from processors.methods.entailment.prompts import as_statement, without_verb

from ..support.classifiers import save_classifier
from ..support.oracle import assert_close, encode, logits_of
from ..support.sentences import save_sentence_encoder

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
        ("Is the user blocked?", "The user is blocked."),
        ("Has the user blocked?", "The user has blocked."),
        ("is this urgent?", "This is urgent."),
        ("Is this a complaint about the fee?", "This is a complaint about the fee."),
        ("Is the message a complaint?", "The message is a complaint."),
        ("Does it ask for a refund?", "It does ask for a refund."),
        ("Is there a deadline?", "There is a deadline."),
        ("Must the tenant pay?", "The tenant must pay."),
        ("Should this be escalated?", "This should be escalated."),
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
        "Is de klant boos?",
        "Was ist das?",
        "Do que se trata?",
        "Was the credit card stolen?",
        "Is the amount the customer paid correct?",
        "Is this about billing?",
        "Is IT support down?",
        "Is he or she late?",
        "Does it name any product?",
        "Is it not late?",
        "Is it late, is it lost?",
        "Have it sent?",
    ],
)
def test_any_other_text_stays(text):
    assert as_statement(text) == text


def test_an_earlier_model_keeps_its_wording():
    asked = [
        "Do not guess. Is it late? Judge by the date.",
        "May the tenant's guest stay?",
        "Did Ada Lovelace write it?",
    ]
    read = ["Do not guess. It late. Judge by the date.", "The tenant's guest may stay.", asked[2]]
    assert list(map(without_verb, asked)) == read


@pytest.mark.parametrize(
    "names", ["A|B", "2|1", "sol1|sol2", "ending0|ending1", "Option B|Option A", "opa|opb", "(a)|(b)", "c_01|c_02"]
)
def test_names_that_count_are_not_read(names, nli):
    predictor = Predictor.from_pretrained(nli)
    counted = choice(dict(zip(names.split("|"), ["late", "lost"])))
    assert probabilities(predictor, counted) == pytest.approx(probabilities(predictor, choice(["late", "lost"])))


@pytest.mark.parametrize(
    "names", ["cat|car", "aid|bid", "2020|2021", "10%|20%", "1 star|2 star", "mp3|mp4", "sol1|hyp2", "A|B|other"]
)
def test_names_that_say_something_do_not_merely_count(names):
    assert not merely_count(names.split("|"))


@pytest.mark.parametrize("template", ["This is a {} story.", "{} is the topic", "It is about {}", 'Topic:  "{}".'])
def test_a_template_is_filled_as_the_zero_shot_pipeline_fills_it(template, tmp_path):
    folder = save_classifier("bert", tmp_path, ["other", "entailment"], label2id={"other": 0, "entailment": 1})
    names = ["sport", "income tax", "{}"]
    stock = pipeline("zero-shot-classification", folder)(
        "A goal.", names, hypothesis_template=template, multi_label=True
    )
    odds = [score / (1 - score) for score in map(dict(zip(stock["labels"], stock["scores"])).get, names)]
    record = {"state": "A goal.", "questions": {"q": {"type": "choice", "instructions": template, "criteria": names}}}
    predictor = Predictor.from_pretrained(folder, debias=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert probabilities(predictor, record) == pytest.approx([each / sum(odds) for each in odds], abs=1e-4)


def test_a_question_that_cannot_be_read_as_meant_is_warned_of_once(nli, language_model, tmp_path):
    filled = {"type": "choice", "instructions": "It is {}.", "criteria": ["late", "lost"]}
    everywhere = {
        "wordless": {"type": "noul"},
        "blank": {"type": "noul", "instructions": " ", "criteria": {"true": ""}},
        "claim": {"type": "noul", "instructions": "It is {}."},
        "code": {**filled, "instructions": "What does x = {} make?"},
    }
    fine = {"described": {"type": "noul", "criteria": {"true": "Late."}}, "bare": {**filled, "instructions": None}}
    record = {"state": "Hello.", "questions": {**everywhere, "filled": filled, **fine}}
    encoder = save_sentence_encoder(tmp_path)[0]
    for model, layout in [(nli, None), (language_model, "likelihood"), (language_model, "letters"), (encoder, None)]:
        predictor = Predictor.from_pretrained(model, option_layout=layout)
        with pytest.warns(JevWarning) as said:
            predictor(record)
            predictor(record)
        named = [str(each.message).split("'")[1] for each in said if "instructions`" in str(each.message)]
        named += [str(each.message).split("'")[1] for each in said if "`{}`" in str(each.message)]
        assert named == [*everywhere, *["filled"] * (model != nli)]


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
