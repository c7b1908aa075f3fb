"""`push` against a Hub on loopback. The oracle is plain `load_dataset`, which also checks the card's counts."""

import io
import json
import os
import re
from pathlib import Path

import datasets
import duckdb
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard

import jev_dataset
from jev_dataset import hub as pushing
from jev_dataset import push
from jev_dataset.io import remote
from jev_dataset.io.report import MixReport
from jev_dataset.reader import Reader

from ..support.records import FIXTURES, TICKET, exactly, make_records, noul, read

OWNERS = """---
license: cc-by-4.0
extra_gated_prompt: Ask first.
tags:
- support
configs:
- config_name: raw
  data_files: data/raw/train-*
  default: true
---
# Our corpus

Written by its owner.
"""


def numbered(start, stop, **fields):
    return [{**noul(f"text {number}"), **fields} for number in range(start, stop)]


def parquet(records):
    jev_dataset.load(records)["train"].to_parquet(content := io.BytesIO())
    return content.getvalue()


def plain(repo="org/set", config=None, **options):
    loaded = datasets.load_dataset(repo, config, **options)
    return {split: [jev_dataset.to_record(row) for row in rows] for split, rows in loaded.items()}


def card(hub):
    return hub.repos["org/set"].files["README.md"].decode()


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(remote.random, "uniform", lambda low, high: 0)


def test_records_come_back_exactly_and_a_dry_run_shows_the_same_files(hub):
    records = {"train": [TICKET, *make_records(30)], "test": make_records(5, seed=1)}
    assert push(records, "org/set", max_shard_size=4000).splits == {"train": 31, "test": 5}
    assert exactly(plain()) == exactly(records)
    assert len(hub.repos["org/set"].sizes) == 1 and len(hub.repos["org/set"].files) > 4
    push(records, "org/set", max_shard_size="4KB", dry_run="dry")
    files = {path.relative_to("dry").as_posix(): path.read_bytes() for path in Path("dry").rglob("*.*")}
    assert files == hub.repos["org/set"].files


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_what_the_owner_has_stays(hub, ending):
    theirs = {"data/raw/train-00000-of-00001.parquet": parquet(numbered(90, 92)), "data/train-notes.txt": b"mine"}
    repository = hub.create("org/set", {"README.md": ("\n" + OWNERS).replace("\n", ending), **theirs})
    push({"train": numbered(0, 3), "test": numbered(3, 5)}, "org/set", config_name="tickets")
    repository.put({"README.md": card(hub) + "\nAnd a later word.\n"})
    push({"test": numbered(5, 6)}, "org/set", config_name="tickets")
    assert plain(config="tickets") == {"train": numbered(0, 3), "test": numbered(5, 6)}
    assert plain() == {"train": numbered(90, 92)}
    assert theirs.items() <= repository.files.items()
    header, text = DatasetCard(card(hub)).data, DatasetCard(card(hub)).text
    assert (header.license, header.extra_gated_prompt, header.tags) == (
        "cc-by-4.0",
        "Ask first.",
        ["support", "jev", "decision"],
    )
    assert text.startswith("# Our corpus\n\nWritten by its owner.\n".replace("\n", ending)) and text.endswith(
        "later word.\n"
    )
    assert text.count("## Schema") == text.count("| test | 1 | 1 | 1 |") == 1


@pytest.mark.parametrize("declared", ["", "---\nconfigs:\n- config_name: default\n  data_files: data/train-*\n---\n"])
def test_older_shards_are_replaced_whatever_their_names(hub, declared):
    older = {f"data/train-{name}.parquet": parquet(numbered(0, 2)) for name in ("00000", "00001-of-00009", "old")}
    repository = hub.create("org/set", {"README.md": declared, **older})
    push(numbered(5, 8), "org/set")
    assert plain()["train"] == read("org/set") == numbered(5, 8)
    assert older.keys() & repository.files.keys() == {"data/train-old.parquet"}  # it is no shard, so it is only unread


def test_other_configs_keep_their_files_and_a_view_follows(hub):
    push(numbered(0, 4), "org/set", config_name="a", max_shard_size=200)
    header = DatasetCard(card(hub))
    sample = min(name for name in hub.repos["org/set"].files if name.startswith("a/"))
    header.data.configs += [
        {"config_name": "all", "data_files": "*/train-*"},
        {"config_name": "sample", "data_files": sample},
    ]
    header.data.dataset_info = [header.data.dataset_info, {**header.data.dataset_info, "config_name": "all"}]
    hub.repos["org/set"].put({"README.md": str(header)})
    before = plain(config="sample")
    push(numbered(4, 6), "org/set", config_name="b")
    assert plain(config="all")["train"] == numbered(0, 6)

    push(numbered(10, 14), "org/set", config_name="a", max_shard_size=200)
    assert (plain(config="a")["train"], plain(config="sample")) == (numbered(10, 14), before)


def test_stock_pushes_and_ours_take_turns(hub):
    push(numbered(0, 3), "org/set")
    jev_dataset.load(numbered(3, 5))["train"].push_to_hub("org/set", split="test")
    assert plain() == {"train": numbered(0, 3), "test": numbered(3, 5)}
    push({"test": numbered(5, 6)}, "org/set", append=True)
    assert plain() == {"train": numbered(0, 3), "test": numbered(3, 6)}
    assert "| test | 3 | - |" in card(hub)
    jev_dataset.load(numbered(7, 8))["train"].push_to_hub("org/set", split="test")
    assert plain() == {"train": numbered(0, 3), "test": numbered(7, 8)}


def test_a_busy_hub_costs_no_second_upload(hub):
    statuses = iter([409, 429, 503])
    hub.before_commit = lambda: next(statuses, None)
    push(numbered(0, 3), "org/set")
    assert len(hub.uploaded) == 1 and plain() == {"train": numbered(0, 3)}


@pytest.mark.parametrize("append", [False, True])
def test_many_shards_take_several_commits_and_appear_at_once(hub, append, monkeypatch):
    monkeypatch.setattr(pushing, "_MOST_FILES", 4)
    before, new = numbered(0, 9), numbered(20, 30)
    push(before, "org/set", max_shard_size=1)
    repository = hub.repos["org/set"]
    with pytest.raises(FileNotFoundError, match="unfinished"):
        read("org/set", revision=list(repository.commits)[1])
    first = len(repository.commits)
    statuses = iter([None, 403])
    hub.before_commit = lambda: next(statuses, None)
    with pytest.raises(OSError, match="Not now"):
        push(new, "org/set", append=append, max_shard_size=1)
    push(new, "org/set", append=append, max_shard_size=1)
    seen = [read("org/set", revision=commit) for commit in list(repository.commits)[first:]]
    wanted = before * append + new
    assert seen[:2] == [before] * 2 and seen[2:] == [wanted] * (len(seen) - 2) and plain()["train"] == wanted
    assert max(repository.sizes) <= 5 and len(repository.files) == 1 + len(wanted)
    assert "path: data/train-*" in card(hub)


def test_an_append_sends_only_what_is_new_and_only_once(hub):
    push(numbered(0, 50), "org/set")
    first = dict(hub.repos["org/set"].files)
    assert push(numbered(50, 53), "org/set", append=True).records == 3
    assert len(hub.uploaded) == 2 and hub.repos["org/set"].files["data/train-00000-of-00001.parquet"] in first.values()
    commits = len(hub.repos["org/set"].commits)
    for again, options in [(numbered(50, 53), {}), (numbered(50, 53), {"max_shard_size": 1}), (numbered(0, 50), {})]:
        assert push(again, "org/set", append=True, **options).records == 0
    assert len(hub.repos["org/set"].commits) == commits
    assert plain()["train"] == read("org/set") == numbered(0, 53)
    assert "| train | 53 | 53 | 53 |" in card(hub)


@pytest.mark.parametrize("rival", [numbered(10, 12), numbered(20, 23)])
def test_two_appends_at_once_both_land(hub, rival):
    def come_first():
        hub.before_commit = lambda: None
        push(rival, "org/set", append=True)

    push(numbered(0, 3), "org/set")
    hub.before_commit = come_first
    push(numbered(20, 23), "org/set", append=True)
    assert plain()["train"] == numbered(0, 3) + rival + numbered(20, 23) * (rival != numbered(20, 23))
    assert "path: data/train-*" in card(hub)


def test_a_branch_or_a_pull_request_leaves_main_alone(hub, monkeypatch):
    monkeypatch.setattr(pushing, "_MOST_FILES", 2)
    push(numbered(0, 3), "org/set")
    push(numbered(3, 4), "org/set", append=True, revision="next")
    opened = push(numbered(4, 9), "org/set", append=True, create_pr=True, max_shard_size=1)
    assert opened.output.endswith("/discussions/2") and len(hub.repos["org/set"].branches) == 3
    assert plain()["train"] == numbered(0, 3) and plain(revision="next")["train"] == numbered(0, 4)
    assert read("org/set", revision="refs/pr/2") == numbered(0, 3) + numbered(4, 9)


def test_an_earlier_releases_repository_takes_an_append(hub):
    folder = FIXTURES / "v5" / "pushed-without-markers"
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    files["README.md"] = files["README.md"].replace(b"## Example", b"## Our note\n\nKeep this.\n\n## Example")
    hub.create("org/set", files)
    before = plain()
    push(numbered(0, 2), "org/set", append=True)
    assert plain() == {**before, "train": before["train"] + numbered(0, 2)}
    text = card(hub)
    assert [text.count(words) for words in ("Keep this.", "| split | records |", "## Schema", "## Example")] == [1] * 4
    assert f"| train | {len(before['train']) + 2} |" in text and "`CC0`" in text


def test_a_repository_in_an_older_schema_names_the_step(hub):
    repository = hub.create(
        "org/set", {"data/train-00000-of-00001.parquet": (FIXTURES / "v1" / "records.parquet").read_bytes()}
    )
    before, files = read("org/set"), dict(repository.files)
    for data, options in [(numbered(0, 2), {"append": True}), ({"test": numbered(0, 2)}, {})]:
        with pytest.raises(ValueError, match=r"jev_dataset\.push\(.*\)") as raised:
            push(data, "org/set", **options)
    assert repository.files == files
    exec(re.search(r"jev_dataset\.push\(.*\)", str(raised.value))[0])
    push(numbered(0, 2), "org/set", append=True)
    assert plain()["train"] == before + numbered(0, 2)


def test_licences_survive_the_hub(hub):
    push(jev_dataset.mix([{"data": numbered(0, 3), "name": "a", "licence": "MIT"}]), "org/set")
    push(jev_dataset.mix([{"data": numbered(3, 5), "name": "b", "licence": "CC0"}]), "org/set", append=True)
    jev_dataset.save("org/set", "parts", num_shards=2)
    wanted = {"a": "MIT", "b": "CC0"}
    for data in (
        "org/set",
        "parts",
        jev_dataset.load("org/set", streaming=True),
        jev_dataset.map(jev_dataset.load("org/set"), dict),
    ):
        assert MixReport.of(jev_dataset.mix([data])).licences() == wanted
    push("parts", "org/other")
    assert MixReport.of(jev_dataset.load("org/other")).licences() == wanted and "`CC0`" in card(hub)
    push(numbered(0, 2), "org/set")
    assert MixReport.of(jev_dataset.load("org/set")) is None and "CC0" not in card(hub)


def test_the_cards_snippets_give_the_labels(hub):
    records = [*make_records(20), noul(label=None)]
    with pytest.warns(jev_dataset.JevWarning, match="without a label"):
        push(records, "org/set", config_name="tickets")
        push(records, "org/set", config_name="tickets", dry_run="dry")
    wanted = [
        (question["name"], None if question["label"] is None else question["options"][question["label"]])
        for row in jev_dataset.load(records)["train"]
        for question in row["questions"]
    ]
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", card(hub), re.DOTALL)), names)
    rows = names["rows"].astype(object).where(names["rows"].notna(), None)
    assert list(zip(rows["question"], rows["answer"])) == wanted
    query = re.search(r"```sql\n(.*?)```", card(hub), re.DOTALL)[1].replace("hf://datasets/org/set", "dry")
    assert [row[2:] for row in duckdb.sql(query).fetchall()] == wanted


def test_a_gated_repositorys_card_shows_no_record(hub):
    hub.create("org/set", {}).gated = "manual"
    push([noul("a private matter")], "org/set")
    assert "private matter" not in card(hub)


@pytest.mark.parametrize(
    "data, options, words",
    [
        ({"all": [noul()]}, {}, "not 'all'"),
        ({"train": [noul()], "test": []}, {}, "no records: in the test split"),
        ([noul()], {"config_name": "data"}, "default config's folder"),
        ([noul()], {"config_name": "../x"}, "only letters"),
        ([noul()], {"max_shard_size": "big"}, "big"),
    ],
)
def test_what_could_not_be_loaded_is_not_sent(hub, data, options, words):
    with pytest.raises(ValueError, match=words):
        push(data, "org/set", **options)
    assert not hub.repos


def test_a_card_that_cannot_be_fetched_is_never_taken_for_none(hub, monkeypatch):
    repository = hub.create("org/corpus", {"README.md": OWNERS.encode()})
    hub.before_read = lambda name: 503 * (name == "README.md")
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(OSError):
        push(numbered(0, 3), "org/corpus")
    assert repository.files == {"README.md": OWNERS.encode()}


def test_a_shard_that_cannot_fetch_its_footer_fails(hub):
    push(numbered(0, 40), "org/corpus")
    refusals = iter([403])
    hub.before_read = lambda name: name.endswith(".parquet") and next(refusals, None)
    with pytest.raises(OSError, match="403"):
        jev_dataset.save("org/corpus", "parts", num_shards=2, shard_index=1)


def test_an_unchanged_shard_is_sent_again_if_another_push_replaces_it_meanwhile(hub):
    push(numbered(0, 3), "org/corpus")

    def interfere():
        hub.before_commit = lambda: None
        push(numbered(0, 7), "org/corpus")

    hub.before_commit = interfere
    push({"train": numbered(0, 3), "test": numbered(3, 5)}, "org/corpus")
    assert datasets.load_dataset("org/corpus").num_rows == {"train": 3, "test": 2}


def test_an_owners_table_stays_the_default(hub):
    hub.create("org/corpus", {"train.csv": b"text\nhello\n"})
    with pytest.warns(jev_dataset.JevWarning, match="in the format of 'default'"):
        push(numbered(0, 3), "org/corpus", config_name="tickets")
    assert datasets.load_dataset("org/corpus")["train"]["text"] == ["hello"]
    assert read("org/corpus", config="tickets") == numbered(0, 3)


@pytest.mark.parametrize(("group", "most"), [(6000, 6), (300, 2.5)])
def test_a_stream_fetches_a_row_group_only_a_few_times(hub, group, most):
    records = [noul(os.urandom(200).hex()) for _ in range(6000)]
    pq.write_table(jev_dataset.load(records)["train"].data.table, file := io.BytesIO(), row_group_size=group)
    hub.create("org/corpus", {"train.parquet": file.getvalue()})
    blocks = Reader("org/corpus").scanner("train").blocks(16)
    assert sum(1 for block in blocks for _ in block()) == 6000
    assert len(blocks) >= 4 and sum(size for _, size in hub.fetched) < most * len(file.getvalue())


def test_a_push_that_would_change_the_format_of_other_configs_is_refused(hub):
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in "ab"]
    card = f"---\ntags: nlp\nconfigs: {configs}\n---\n"
    line = json.dumps(noul()) + "\n"
    repository = hub.create("org/corpus", {"README.md": card, "a.jsonl": line, "b.jsonl": line})
    with pytest.raises(ValueError, match="First rewrite that one"):
        push("org/corpus", "org/corpus", config="a", config_name="a")
    with pytest.warns(jev_dataset.JevWarning, match="in the format of 'a'"):
        push("org/corpus", "org/corpus", config="b", config_name="b")
    push("org/corpus", "org/corpus", config="a", config_name="a")
    assert [len(datasets.load_dataset("org/corpus", name)["train"]) for name in "ab"] == [1, 1]
    assert DatasetCard(repository.files["README.md"].decode()).data.tags == ["nlp", "jev", "decision"]


def test_parts_go_to_a_new_branch_and_are_never_of_nothing(hub):
    jev_dataset.save(numbered(0, 3), "hf://datasets/org/out@new/parts", num_shards=2)
    assert read("hf://datasets/org/out@new/parts") == numbered(0, 3)
    Path("empty.jsonl").touch()
    with pytest.raises(jev_dataset.JevError, match="no records"):
        jev_dataset.save("empty.jsonl", "parts", num_shards=2)
