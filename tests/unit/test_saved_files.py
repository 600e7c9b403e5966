"""Files as people, Windows and spreadsheets save them: the same result, or a message that names the cause."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from fleetctl import FleetError, files, inventory
from fleetctl.inventory.json_schema import FILE_NAME, schema_text
from fleetctl.inventory.rows import read_rows
from fleetctl.secrets.stores import parse_dotenv
from fleetctl.sources.formats import read_listing, read_listing_file
from tests.driver import ROOT

INVENTORY = "hosts:\n  - gpu1\npools:\n  p:\n    command: |\n      echo café\n      run {worker}\n    per_gpu: 4\n"
CSV = 'case_id,prompt,lr\n007,"a cat, sitting",1e-4\nc2,café,0.10\n'
JSONL = '{"case_id": "007", "prompt": "a cat, sitting", "lr": 1e-4}\n{"case_id": "c2", "prompt": "café", "lr": 0.10}\n'
ROWS = [["007", "a cat, sitting", "1e-4"], ["c2", "café", "0.10"]]
COLUMNS = ["case_id", "prompt", "lr"]

SAVED = {
    "plain": str.encode,
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines around it": lambda text: f"\n\n{text}\n\n".encode(),
    "pasted with its code fence": lambda text: f"```text\n{text}```\n".encode(),
}


def read_back(data):
    Path("saved").write_bytes(data)
    return files.read_text(Path("saved"))


def rows(name, data):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [[row[column] for column in COLUMNS] for row in read_rows(files.read_text(Path(name)), name, COLUMNS, 99)]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_every_kind_of_file_however_it_was_saved(save):
    Path("inventory.yaml").write_bytes(save(INVENTORY))
    assert inventory.load().pools[0].command == "echo café\nrun {worker}\n"
    assert rows("a.csv", save(CSV)) == rows("a.jsonl", save(JSONL)) == ROWS
    assert parse_dotenv(read_back(save("A=café\nexport B='x y' # c\n")), "f") == {"A": "café", "B": "x y"}
    assert list(read_rows(read_back(save("a b.wav\n# c\n")), "f.TXT", ["line"], 9)) == [{"line": "a b.wav"}]


def test_a_code_fence_is_removed_only_from_files_that_people_write():
    fenced = "```text\ngpu1\n```\n"
    assert read_back(fenced.encode()) == "\ngpu1\n"
    assert files.read_generated(Path("saved")) == files.decode(fenced.encode(), "its output") == fenced
    Path("hosts").write_text(f"# The first rack\n{fenced}```\ngpu2\n```\n")
    assert [host.name for host in read_listing_file(Path("hosts").resolve())] == ["gpu1", "gpu2"]
    with pytest.raises(FleetError, match=r"its output:1: .* is not a host"):
        read_listing(fenced, "its output", ".")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("semicolons.csv", "case_id;prompt;lr\n007;a cat, sitting;1e-4\nc2;café;0.10\n"),
        ("excel.csv", 'sep=;\n"case_id";"prompt";"lr";;\n007;a cat, sitting;1e-4;;\n;;;;\nc2;café;0.10;;\n'),
        ("tabs.csv", "case_id\tprompt\tlr\n007\ta cat, sitting\t1e-4\nc2\tcafé\t0.10"),
        ("title.CSV", "Requests for March,,\n\n" + CSV),
        ("headings.csv", CSV.replace("case_id,prompt,lr", "Case ID , PROMPT,Lr")),
        ("spaces.csv", 'case_id, prompt, lr\n007, "a cat, sitting", 1e-4\nc2, café, 0.10\n'),
        ("pandas.csv", ',lr,prompt,case_id\n0,1e-4,"a cat, sitting",007\n1,0.10,café,c2\n'),
        ("two-exports.csv", CSV.replace("\nc2", "\ncase_id,prompt,lr\nc2")),
        ("array.json", "[\n" + JSONL.replace("}\n{", "},\n{").replace(', "', ',\n"') + "]"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_rows_in_other_forms(name, text):
    assert rows(name, text) == ROWS


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", CSV.encode("cp1252"), "a.csv:3: this is not UTF-8"),
        ("a.csv", b"PK\x03\x04\x14\x00", "workbook"),
        ("a.csv", "case_id,prompt,lr\na,1,0.1\nb,2,0.2\nTotal,3,0.3\n", "a.csv:4: this looks like a row of totals"),
        ("a.csv", CSV + "Total,,0.1001\n", "a.csv:4: this looks like a row of totals"),
        ("a.csv", CSV.replace("lr\n", "lr\n,,(1/s)\n"), "a.csv:2: this looks like a row of units"),
        ("a.csv", "case_id;prompt;lr\n1;a;0,5\n", "decimal comma"),
        ("a.csv", "case_id;prompt;lr\n1;a;1\xa0000\n", "thousands"),
        ("a.csv", CSV + "c3,#N/A,1\n", "spreadsheet error"),
        ("a.csv", CSV + "c3,a cat, sitting,1\n", "a.csv:4: this row has 4 cells"),
        ("a.csv", CSV + 'c3,"cut sho', "a.csv:4: this row cannot be read"),
        ("a.csv", CSV.replace("lr\n", "lr,LR\n"), "two columns"),
        ("a.csv", "007,a,1\n", "no header"),
        ("a.csv", '"case_id,prompt,lr"\n"007,a,1"\n', "a.csv:1: the header has no column `case_id`"),
        ("a.csv", 'case_id,"prompt, long",lr\n007,a,1\n', "a.csv:1: the header has no column `prompt`"),
        ("a.csv", "case_id,prompt,lr\n", "no rows"),
        ("a.jsonl", JSONL + '{"case_id": 1, "prompt": null, "lr": 1}', "a.jsonl:3: this row has no `prompt`"),
        ("a.jsonl", JSONL + '{"lr": 1, "lr": 2}', "a key stands twice"),
        ("a.jsonl", JSONL + "{'lr': 1}", "a.jsonl:3: this row is not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_rows_that_are_ambiguous_or_broken(name, data, words):
    with pytest.raises(FleetError) as raised:
        rows(name, data)
    assert words in raised.value.message and raised.value.fix


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("run {worker}", "run\xa0{worker}", "non-breaking space"),
        ("per_gpu: 4", "per_gpu:\xa04", "non-breaking space"),
        ("run {worker}", "run \u2013worker {worker}", "dash"),
        ("run {worker}", "run --name \u201c{worker}\u201d", "curly"),
        ("  - gpu1", "\t- gpu1", "tabs"),
    ],
)
def test_what_a_word_processor_does_to_an_inventory_is_named(old, new, words):
    Path("inventory.yaml").write_text(INVENTORY.replace(old, new))
    with pytest.raises(FleetError, match=words):
        inventory.load()


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 30)
)
PAST_A_LIMIT = {
    "size": (lambda: "#" * (9 << 20), "larger than 8 MiB"),
    "nesting": (lambda: "hosts: " + "[" * 1_000_000, "nested more than 32 deep"),
    "aliases": (lambda: BOMB, "expands to more than"),
    "a range": (lambda: "hosts:\n  - a[1-999999999]b[1-999999999]", "more than 10,000 hosts"),
    "many ranges": (lambda: "hosts:\n" + "  - a[1-9999]\n" * 10_000, "more than 10,000 hosts"),
    "workers": (lambda: INVENTORY.replace("4", "1001"), "0 to 1,000"),
}


@pytest.mark.parametrize(("text", "words"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_past_a_limit_the_refusal_needs_little_time_and_memory(ctl, text, words):
    Path("inventory.yaml").write_text(text())
    assert words in ctl("hosts", status=2, limits="-v 500000 -t 10").stderr


@pytest.mark.parametrize(
    "source", [{"type": "file", "path": "/dev/zero"}, {"type": "command", "command": "yes"}], ids=str
)
def test_a_source_with_no_end_is_cut_off(ctl, source):
    ctl.write(sources=[source])
    assert "64 MiB" in ctl("hosts", status=1, limits="-v 1000000 -t 20").stderr


def test_the_published_schema_is_current_and_init_points_editors_to_it(ctl):
    assert (ROOT / FILE_NAME).read_text() == schema_text() == ctl("schema").stdout
    ctl("init", "--hosts", "gpu1", "-i", "sub/fleet.yaml")
    assert Path("sub/fleet.yaml").read_text().startswith(f"# yaml-language-server: $schema={FILE_NAME}\n")
    assert Path("sub", FILE_NAME).read_text() == schema_text()


def test_the_schema_takes_every_example_and_refuses_a_typo():
    validator = jsonschema.Draft7Validator(json.loads(schema_text()))
    validator.check_schema(validator.schema)
    for path in (ROOT / "inventory.example.yaml", *ROOT.glob("examples/*.yaml")):
        validator.validate(yaml.safe_load(path.read_text()))
    for wrong in (INVENTORY.replace("per_gpu", "per_gpus"), INVENTORY.replace("4", "many"), "sources: [{type: file}]"):
        assert not validator.is_valid(yaml.safe_load(wrong))
