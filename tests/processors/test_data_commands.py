"""validate, stats, show, convert, split and push."""

import json
import os
from pathlib import Path

import datasets
import pytest

import jev_dataset

from ..support.processes import python
from ..support.records import TICKET, ask, exactly, make_records, noul, read, write

HOSTILE = "\x1b[31m[bold]<b>|```\u202e"


def test_validate_lists_every_problem_and_its_counts_add_up(cli):
    twice = {"state": "s", "questions": {"a": {"type": "x"}, "b": {"type": "noul", "label": "?"}}}
    bad = [b'{"cut', json.dumps(twice).encode(), b'"caf\xe9"', json.dumps(ask(type="y")).encode()]
    Path("data.jsonl").write_bytes(b"\n".join([bad[0], json.dumps(noul()).encode(), *bad[1:]]))
    found = cli("validate", "data.jsonl", "--json", "--rejects", "bad.jsonl", status=1).json
    assert (found["records"], found["valid"], found["invalid"]) == (5, 1, 4)
    assert {
        group["cause"]: [(place["line"], place["question"]) for place in group["places"]] for group in found["errors"]
    } == {
        "broken JSON": [(1, None)],
        "unknown type": [(3, "a"), (5, "q")],
        "label is not yes or no": [(3, "b")],
        "bytes that are not UTF-8": [(4, None)],
    }
    assert sum(group["count"] for group in found["errors"]) == 5
    assert Path("bad.jsonl").read_bytes().splitlines() == bad
    assert "data.jsonl, line 5, question 'q'" in cli("validate", "data.jsonl", status=1).out


def test_validate_warns(cli):
    biased = [{**ask(type="choice", criteria=["a", "b"], label="a"), "state": n} for n in range(20)]
    swapped = {**ask(type="choice", criteria=["b", "a"], label="a"), "state": 0}
    write(
        "train.jsonl",
        [
            {"id": 1, **noul({"a": 1, "b": 2})},
            {"id": 1, **noul({"b": 2, "a": 1}, label=False)},
            noul("t", soft=0.1),
            *biased,
            swapped,
        ],
    )
    Path("test.jsonl").write_text('{"state": "u", "state": "t", "questions": {"r": {"type": "noul"}}}')
    found = cli("validate", ".", "--json").json
    assert {
        group["cause"]: [(place["file"], place["line"]) for place in group["places"]] for group in found["warnings"]
    } == {
        "duplicate JSON key": [("test.jsonl", 1)],
        "questions without a label": [("test.jsonl", 1)],
        "repeated id": [("train.jsonl", 2)],
        "repeated state with conflicting labels": [("train.jsonl", 2)],
        "state shared between splits": [("test.jsonl", 1)],
        "label disagrees with soft": [("train.jsonl", 3)],
        "right answer nearly always in the same position": [(None, None)],
    }


def test_the_example_is_clean(cli, data):
    found = cli("validate", data, "--json").json
    assert [warning["cause"] for warning in found["warnings"]] == ["near copy of a state in another split"]
    assert found | {"warnings": []} == {
        "records": 680,
        "valid": 680,
        "invalid": 0,
        "errors": [],
        "warnings": [],
    }


def test_stats(cli):
    write("data.jsonl", [{**TICKET, "source": "mail"}, {**noul("x" * 100), "source": "chat"}, noul(label=None)])
    found = cli("stats", "data.jsonl", "--backbone", "tiny", "--max-state", 90, "--max-len", 150, "--json").json
    assert [found[name] for name in ("records", "questions", "labelled", "soft", "teacher")] == [3, 5, 4, 1, 2]
    assert found["option_counts"] == {"2": 3, "3": 2}
    assert found["sources"]["chat"]["labels"] == {"q": {"true": 1}}
    assert [found["token_stats"][name] for name in ("cut_texts", "cut_tokens", "split_records")] == [1, 10, 1]
    limits = [
        word
        for name in ("max_len", "max_state", "max_option")
        for word in (f"--{name.replace('_', '-')}", found["limits_that_fit"][name])
    ]
    fitted = cli("stats", "data.jsonl", "--backbone", "tiny", *limits, "--json").json["token_stats"]
    assert [fitted[name] for name in ("cut_tokens", "split_records", "skipped_questions")] == [0, 0, 0]
    assert "would fit everything" in cli("stats", "data.jsonl", "--backbone", "tiny").out


def test_stats_of_completions(cli):
    write("pairs.jsonl", [{"context": "é", "completion": "ab"}, {"context": [1], "completion": [2] * 9}])
    stats = cli("stats", "pairs.jsonl", "--completions", "--backbone", "tiny", "--max-len", 8, "--json").json[
        "token_stats"
    ]
    assert [stats[name] for name in ("processed", "discarded", "raw_chars_count", "raw_bytes_count")] == [2, 1, 3, 4]


def test_show(cli):
    write(
        "data.jsonl",
        [
            noul(),
            {
                "state": "s",
                "questions": {"a": {"type": "choice", "criteria": ["x"]}, "b": {"type": "score", "criteria": ["y"]}},
            },
        ],
    )
    (row,) = cli("show", "data.jsonl", "--index", 1, "--json").json["rows"]
    assert row["tokens"] == [
        "<s>",
        "<state>",
        "s",
        "<q>",
        "<opt>",
        "x",
        "</opt>",
        "<decide>",
        "<q>",
        "<opt>",
        "y",
        "</opt>",
        "<decide>",
    ]
    assert row["position_ids"] == [0, 1, 2, 3, 4, 5, 6, 7, 3, 4, 5, 6, 7]
    assert row["mask"][-1] == "###.....#####"
    assert "counts from 0" in cli("show", "data.jsonl", "--index", 2, status=1).err


@pytest.mark.parametrize("command", ["validate", "stats", "show"])
def test_text_cannot_act_on_the_terminal(cli, command):
    question = {"type": "choice", "criteria": [HOSTILE, "b"], "label": HOSTILE, "soft": [0, 1]}
    write("data.jsonl", [{"state": HOSTILE, "source": HOSTILE, "questions": {HOSTILE: question}}])
    printed = cli(command, "data.jsonl").out
    assert "[bold]" in printed
    assert not {"\x1b", "\u202e"} & set(printed)


@pytest.mark.parametrize(
    ("name", "dialect"),
    [("out.parquet", "jev"), ("out.json", "jev"), ("out.jsonl.zst", "kev"), ("out.jsonl.gz", "gold")],
)
def test_convert_round_trips(cli, name, dialect):
    records = [TICKET, noul(soft=0.1), ask(type="score", criteria=["1", "2", "3"], label=1), *make_records(20)]
    result = cli("convert", write("in.jsonl", records), "-o", name, "--to", dialect)
    assert ("has no teacher" in result.err) == (dialect != "jev")
    assert read(name) == records


def test_outputs_are_whole_and_spare_their_input(cli):
    write("in.jsonl", [noul(), noul(None)])
    os.symlink("in.jsonl", "link.jsonl")
    assert "line 2: no state" in cli("convert", "in.jsonl", "-o", "out.parquet", status=1).err
    for argv in (["convert", "in.jsonl", "-o", "link.jsonl"], ["validate", ".", "--rejects", "in.jsonl"]):
        assert "also an input" in cli(*argv, status=1).err
    assert "not an empty folder" in cli("split", "in.jsonl", "-o", ".", status=1).err
    assert sorted(os.listdir()) == ["in.jsonl", "link.jsonl"]
    assert "Skipped 1 bad record" in cli("convert", "in.jsonl", "-o", "out.jsonl", "--on-error", "skip").err


KILLED = """
import os, sys
from jev_dataset.records import record
from processors.cli.main import main
import jev_dataset
make, calls = record.to_table, []
def dying(records):
    calls.append(1)
    return os._exit(9) if len(calls) == 2 else make(records)
record.to_table = dying
jev_dataset.load("in.jsonl") if sys.argv[1] == "load" else main(["convert", "in.jsonl", "-o", "out.parquet"])
"""


def test_a_kill_leaves_no_partial_output_and_no_poisoned_cache(cli, tmp_path):
    write("in.jsonl", [noul(n) for n in range(2500)])
    for step in ("load", "convert"):
        python("-c", KILLED, step, cwd=tmp_path, status=9)
    assert not Path("out.parquet").exists()
    assert len(read("in.jsonl")) == 2500


def sides(cli, records, name, *flags):
    cli("split", write(f"{name}.jsonl", records), "-o", name, *flags)
    return {jev_dataset.to_record(row)["id"]: split for split, rows in jev_dataset.load(name).items() for row in rows}


def test_split_is_seeded_stable_and_keeps_states_and_groups_together(cli):
    records = [
        {"id": n, "meta": {"user": n // 2}, "source": "ab"[n < 9], **noul((n + 1) // 2 if n % 8 in (1, 2) else -n)}
        for n in range(1600)
    ]
    flags = ["--group-by", "meta.user"]
    small, grown = sides(cli, records[:800], "small", *flags), sides(cli, records, "grown", *flags)
    assert len(grown) == 1600
    assert small.items() <= grown.items()
    assert all(len({grown[n + step] for step in range(4)}) == 1 for n in range(0, 1600, 8))
    assert all(110 < list(grown.values()).count(side) < 210 for side in ("validation", "test"))
    assert sides(cli, records, "seeded", "--seed", 1, *flags) != grown
    assert {n for n, side in sides(cli, records, "held", "--hold-out", "b", *flags).items() if side == "test"} == set(
        range(12)
    )
    assert "no such source" in cli("split", "held.jsonl", "-o", "x", "--hold-out", "c", status=1).err


def test_a_dry_run_opens_with_plain_load_dataset(cli):
    records = [noul(HOSTILE), *make_records(30)]
    cli("push", write("in.jsonl", records), "org/name", "--dry-run", "repo", "--max-shard-size", "4KB")
    assert len(os.listdir("repo/data")) > 2
    assert exactly([jev_dataset.to_record(row) for row in datasets.load_dataset("repo")["train"]]) == exactly(records)
    assert read("repo") == records
    card = Path("repo/README.md").read_text()
    assert "| train | 31 |" in card
    assert "````json" in card
