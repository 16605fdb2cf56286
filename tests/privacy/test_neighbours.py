"""In a private run, a site's replies and failures do not show one patient, but through noise."""

import json
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli_w
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sites import TABLE, DirectLink, consortium, opened, serve

from fedtail.agreement.counts import NoisyClassCounts
from fedtail.config.declared import DeclaredSchema
from fedtail.config.deployment_options import read_site
from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import TEST, TRAIN, UNUSED
from fedtail.data.declaring import conformed
from fedtail.data.read.declared_samples import read_declared
from fedtail.deployment import wire
from fedtail.deployment.at_site.responder import Responder
from fedtail.deployment.plan import Plan
from fedtail.direct.private import BoundedSums
from fedtail.evaluation.score import NoisyScore

pytestmark = [
    pytest.mark.usefixtures("patient_clock"),
    pytest.mark.filterwarnings("ignore:(overflow|divide by zero) encountered:RuntimeWarning"),
]

SCHEMA = {
    "classes": ["asthma", "healthy", "rare"],
    "columns": {
        "marker": {"range": [1000, 3000], "may_be_empty": True},
        "smoker": {"type": "boolean"},
        "town": {"categories": ["bern", "genève"]},
        "visit": {"type": "date", "range": [18000, 19500]},
    },
}
COLUMNS = ["patient_id", *SCHEMA["columns"], "diagnosis"]
ODD_CELLS = [
    *("", "NA", "1.2.3", "2,5", "1e999", "-1e308", "inf", "72 kg", "<5", "$1 200", "99:00:00"),
    *("01/13/2020", "13/01/2020", "9999-99-99", "1500-01-01", "2020-01-01T00:00:00.123456789"),
    *("2020", "yes", "zermatt", "Total", "# note", "a;b|c\td", "\0", "1234.56789", "1500"),
]
#: One patient's lines. The site has no rare class without them.
ODD_PATIENTS = [
    b"x,1e308,maybe,zermatt,13/13/2020,rare\n",
    b"x,1500,True,bern,2020-01-02,huntington\n",
    b'x,"2,5",\xf6,\xff\xfe,01/13/2020,asthma\n',
    b'x,"1500,True,bern,2020-01-02,rare\n',
    b"x,1500\n",
    b"x,1500,True,bern,2020-01-02,rare,more,cells\n",
    b"x,words,over,all,numbers,\n",
    b",1e999,1,bern,9999-12-31,rare\n",
]


def altered(message, change):
    """Return the message with `change` applied to the options in its terms and in its plan."""
    if message.terms is None:
        return message
    terms, plan = json.loads(message.terms), json.loads(message.plan)
    for config in (terms["config"], *plan["configs"]):
        for section, options in change.items():
            config[section] = config.get(section, {}) | options
    return replace(message, terms=json.dumps(terms), plan=json.dumps(plan))


class North:
    """The messages of an honest run, and fresh copies of one site to play them to."""

    def __init__(self, monkeypatch, *flags):
        Path("schema.toml").write_text(tomli_w.dumps(SCHEMA))
        table = TABLE[TABLE["diagnosis"] != "rare"][:90][["site", *COLUMNS]]
        files = consortium("direct", "--epsilon", 1, "--schema", "schema.toml", *flags, table=table)
        link = DirectLink(files)
        serve(link)
        monkeypatch.setattr("fedtail.deployment.at_site.ledger.os.urandom", bytes)
        self.site, self._copies = read_site(files[0]), count()
        self.header, self.rows = Path(self.site.data).read_bytes().split(b"\n", 1)
        self.contents = [content for name, content, _ in link.recorded if name == "north"]
        self.messages = [wire.decode(wire.Message, content) for content in self.contents]

    def play(self, messages, rows, **entries):
        """Return the responses without their sums, and the sums."""
        name = f"copy-{next(self._copies)}"
        Path(f"{name}.csv").write_bytes(self.header + b"\n" + rows)
        own = {"data": str(Path(f"{name}.csv").resolve()), "out": name}
        site, responder = self.site.model_copy(update=own | entries), Responder()
        seen, sums = [], {}
        for message in messages:
            response = wire.decode(wire.Response, responder.handle(site, wire.encode(message)))
            for reply in response.replies:
                sums |= reply.summed
                reply.summed = {key: torch.zeros_like(one) for key, one in reply.summed.items()}
            seen.append((response.error, wire.encode(response)))
        return seen, sums

    def errors_with_and_without(self, messages, patients, rows=None, **entries):
        """Check that no patient shows but in the sums, within their bound. Gives the errors."""
        rows = self.rows if rows is None else rows
        seen, sums = self.play(messages, rows, **entries)
        for patient in patients:
            seen_with, sums_with = self.play(messages, patient + rows, **entries)
            assert seen_with == seen, patient
            moves = {key: float((sums_with[key] - sums[key]).norm()) for key in sums}
            assert all(move <= 1 + 1e-6 for move in moves.values()), patient
            assert not (moves.get("outcome counts") and moves.get("class counts")), patient
        return [error for error, _ in seen if error]


@pytest.mark.parametrize("grouped", [False, True])
def test_no_patient_shows_in_an_honest_run_even_at_a_site_with_no_other(grouped, monkeypatch):
    north = North(monkeypatch, *["--group-column", "patient_id"] * grouped)
    patients = [b"".join(ODD_PATIENTS)] if grouped else ODD_PATIENTS
    assert north.errors_with_and_without(north.messages, patients) == []
    assert north.errors_with_and_without(north.messages, patients[:2], rows=b"") == []


def schema_with(**changes):
    return {"privacy": {"declared": DeclaredSchema.model_validate(SCHEMA | changes).text}}


@pytest.mark.slow
def test_no_patient_shows_under_an_altered_plan_whether_or_not_it_is_approved(monkeypatch):
    north = North(monkeypatch)
    tiny = SCHEMA["columns"] | {"marker": {"range": [0, 5e-324], "may_be_empty": True}}
    changes = [
        (schema_with(classes=["huntington", "rabies", "zzz"]), None),
        (schema_with(columns=tiny), None),
        ({"data": {"rescale": ["marker=1e300", "town=2"], "ignore": ["visit", "none"]}}, None),
        ({"data": {"map": ["diagnosis:rare="], "decimal": ",", "encoding": "ascii"}}, None),
        ({"data": {"test_share": 0.999, "header": False}}, None),
        ({"partition": {"imbalance": 30}}, "takes no run with --imbalance"),
        ({"data": {"client_column": "town"}}, "takes no run with --client-column"),
        ({"privacy": {"declared": "schema.toml"}}, "must hold the schema itself"),
    ]
    for change, refusal in changes:
        messages = [altered(message, change) for message in north.messages[:4]]
        unapproved = north.errors_with_and_without(messages, ODD_PATIENTS[:1])
        assert "approved another plan" in unapproved[0]
        assert len(unapproved) == len(messages)
        digest = Plan.parse(messages[0].plan).digest
        errors = north.errors_with_and_without(messages, ODD_PATIENTS[:2], plan=digest)
        assert refusal in errors[0] if refusal else not errors, change


def test_the_schema_decides_whatever_a_message_says_of_the_form_classes_and_scaling(monkeypatch):
    north = North(monkeypatch)
    rows = north.rows + ODD_PATIENTS[0]
    messages = []
    for message in north.messages[:4]:
        if message.terms is not None:
            terms = json.loads(message.terms) | {"left_out": ["asthma"]}
            if not message.is_set_up:
                terms["preprocessing"]["scale"] = [1e-38] * 4
                terms["form"]["columns"].reverse()
                terms |= {"classes": ["rare", "asthma", "x"], "grouped": True}
            message = replace(message, terms=json.dumps(terms), form=None)
        messages.append(message)
    honest, other = north.play(north.messages[:4], rows), north.play(messages, rows)
    assert honest[0] == other[0]
    torch.testing.assert_close(honest[1], other[1], rtol=0, atol=0)


def test_no_patient_shows_when_a_statistic_is_altered_or_out_of_its_stage(monkeypatch):
    north = North(monkeypatch)
    ready, counting, query, scoring = north.messages[:4]
    kinds = (NoisyClassCounts, BoundedSums, NoisyScore)
    (counts,), (sums,), (score,) = (opened(content, kinds) for content in north.contents[1:4])

    def asking(message, statistic):
        part = wire.encoded(statistic)
        return replace(message, requests=[(part.name, part.fields)])

    def scored(change):
        tensors = {name: change(tensor) for name, tensor in score.model.tensors.items()}
        return asking(scoring, replace(score, model=replace(score.model, tensors=tensors)))

    elsewhere = json.dumps(json.loads(counting.terms) | {"run": "../elsewhere"})
    messages = [
        ready,
        replace(counting, terms=elsewhere),
        asking(ready, sums),
        asking(query, counts),
        asking(query, replace(sums, classes=2)),
        asking(query, replace(sums, is_table=False)),
        asking(scoring, replace(score, classes=1)),
        scored(lambda tensor: torch.cat([tensor, tensor])),
        scored(lambda tensor: tensor * torch.nan),
        scoring,
    ]
    for rows in (north.rows, b""):
        errors = north.errors_with_and_without(messages, ODD_PATIENTS[:2], rows)
        assert len(errors) == len(messages) - 2
        assert not any("its own log" in error for error in errors)
    assert not Path("elsewhere").exists()


def read(rows, **options):
    lines = [",".join(f'"{cell}"' for cell in row) for row in [COLUMNS, *rows]]
    Path("rows.csv").write_text("\n".join(lines), encoding="utf-8")
    data = Data(source="rows.csv", label="diagnosis", **options)
    dataset = read_declared(DeclaredSchema.model_validate(SCHEMA), data, "north")
    return np.column_stack([dataset.inputs, dataset.labels])


CELL = st.sampled_from(ODD_CELLS) | st.text("0123456789.,-+e:/ %akg", max_size=12)
ROW = st.tuples(*[CELL] * 5, st.sampled_from(["rare", "Asthma", "other", "NA"]))


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(ROW, min_size=2, max_size=5), st.sampled_from([".", ","]))
def test_each_row_is_read_as_it_would_be_alone(rows, decimal):
    options = {"decimal": decimal, "rescale": ["marker=2"]}
    alone = np.concatenate([read([row], **options) for row in rows])
    np.testing.assert_array_equal(read(rows, **options), alone)


def test_cells_by_hand():
    rows = [
        ["a", "1,500.5", "yes", "Bern", "1970-01-03", "RARE"],
        ["two\nlines", "72 kg", "perhaps", "thun", "01/02/1970", "other"],
    ]
    expected = [[1500.5, 1, 0, 2, 2], [np.nan, np.nan, 2, np.nan, 3]]
    np.testing.assert_array_equal(read(rows), expected)
    assert read(rows, date_order="day-first")[1, 3] == 31


GOOD = [["a", 1500.5, True, "bern", "1970-01-03", "rare"], ["b", None, False, None, None, "asthma"]]
AS_READ = [[1500.5, 1, 0, 2, 2], [np.nan, 0, 2, np.nan, 0]]


def as_read(source):
    dataset = read_declared(
        DeclaredSchema.model_validate(SCHEMA), Data(source=source, label="diagnosis"), "north"
    )
    return np.column_stack([dataset.inputs, dataset.labels])


@pytest.mark.parametrize(
    ("line", "is_kept"),
    [
        (b'{"marker": 15', False),
        (b"[1, 2]", False),
        pytest.param(b"[" * 100_000, False, id="nested"),
        (b'{"diagnosis": ["rare"]}', False),
        (b'{"Diagnosis": "rare", "marker": [1], "town": "\xff\\ud800", "extra": {}}', True),
        (b'{"diagnosis": "rare", "marker": 1e999, "MARKER": "x", "smoker": 7}', True),
    ],
)
def test_no_record_of_json_lines_fails_the_reading_or_changes_another(line, is_kept):
    good = [json.dumps(dict(zip(COLUMNS, row, strict=True))).encode() for row in GOOD]
    Path("rows.jsonl").write_bytes(b"\n".join([line, *good]))
    np.testing.assert_array_equal(as_read("rows.jsonl")[int(is_kept) :], AS_READ)
    Path("rows.jsonl").write_bytes(line)
    assert len(as_read("rows.jsonl")) == is_kept


def test_no_row_of_a_workbook_fails_the_reading_or_changes_another():
    book = openpyxl.Workbook()
    odd = ["x", "=B3*2", "perhaps", 7, "Total", "rare", "beyond", "the header"]
    for row in (["Export of the ward"], COLUMNS, *GOOD, odd):
        book.active.append(row)
    book.save("rows.xlsx")
    np.testing.assert_array_equal(as_read("rows.xlsx"), [*AS_READ, [np.nan, np.nan, 2, np.nan, 2]])


@pytest.mark.parametrize("labels", [[0, 1, 1, np.nan], [[1, 0], [0, 1], [0, 1], [1, 7]]])
def test_no_sample_of_an_npz_file_fails_the_reading_or_changes_another(labels):
    images = np.multiply.outer([200, 300, np.nan, 9], np.ones((2, 2)))
    np.savez("scans.npz", x=images, y=labels)
    sizes = {"height": 2, "width": 2, "channels": 1}
    schema = DeclaredSchema.model_validate({"classes": ["0", "1"], "images": sizes})
    dataset = read_declared(schema, Data(source="scans.npz"), "north")
    assert dataset.inputs[:, 0, 0, 0].tolist() == [200, 0, 0, 9]
    in_schema = np.array(names.positions(dataset.classes, schema.classes))
    assert in_schema[dataset.labels].tolist() == [0, 1, 1, -1]


@pytest.mark.parametrize("name", ["rows.arff", "rows.dat"])
@pytest.mark.parametrize(
    ("line", "is_kept"),
    [
        (b"x,1500", False),
        (b"x,1,true,bern,?,rare,one,more", False),
        (b"{1 7, 99 rare}", False),
        pytest.param(b"{" + b"9" * 5000 + b" rare}", False, id="huge index"),
        (b"x,'1,5 kg',\xff\xfe,zermatt,?,rare", True),
        (b"{0 x, 5 rare}", True),
    ],
)
def test_no_row_of_an_arff_file_fails_the_reading_or_changes_another(name, line, is_kept):
    header = "@relation ward\n" + "".join(f"@attribute {column} string\n" for column in COLUMNS)
    start = f"{header}@data\n".encode() + line
    Path(name).write_bytes(
        start + b"\na, 1500.5, true, 'bern', 1970-01-03, rare\nb,?,false,?,?,asthma"
    )
    np.testing.assert_array_equal(as_read(name)[int(is_kept) :], AS_READ)
    Path(name).write_bytes(start)
    assert len(as_read(name)) == is_kept


def save_grey(path, level):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), level).save(path)


def usable_images(source, **options):
    """Return the grey level, class and side of each image that a private run would use."""
    sizes = {"height": 2, "width": 2, "channels": 1}
    schema = DeclaredSchema.model_validate({"classes": ["a", "b"], "images": sizes})
    read = read_declared(schema, Data(source=source, **options), "north")
    dataset = conformed(read, schema, exact_names=False, may_be_empty=True)
    sides = np.full(len(dataset.labels), TRAIN) if dataset.sides is None else dataset.sides
    return [
        (int(image.max()), dataset.classes[label], int(side))
        for image, label, side in zip(dataset.inputs, dataset.labels, sides, strict=True)
        if side != UNUSED
    ]


def test_an_image_that_cannot_be_read_or_decoded_is_black():
    save_grey("images/a/1.png", 200)
    Path("images/b").mkdir()
    Path("images/b/2.png").write_bytes(b"damaged")
    Path("images/b/3.png").write_bytes(b"\x1f\x8b and no more of a gzipped file")
    Path("images/b/4.png").symlink_to("nowhere.png")
    assert usable_images("images") == [(200, "a", TRAIN), *[(0, "b", TRAIN)] * 3]


@pytest.mark.parametrize(
    ("path", "as_used"),
    [
        ("stray.png", []),
        ("export/stray.png", []),
        ("export/train/c/other.png", []),
        ("export/test/B/visit 2/deep.png", [(7, "b", TEST)]),
        ("b/shallow.png", [(7, "b", TRAIN)]),
    ],
)
def test_no_place_of_an_image_fails_the_reading_or_changes_another(path, as_used):
    Path("images").mkdir()
    assert usable_images("images") == []
    save_grey(f"images/{path}", 7)
    assert usable_images("images") == as_used
    save_grey("images/export/train/a/1.png", 100)
    save_grey("images/export/test/b/2.png", 200)
    assert sorted(usable_images("images")) == [*as_used, (100, "a", TRAIN), (200, "b", TEST)]


@pytest.mark.parametrize(
    "line",
    [
        "lost.png,3,a",
        "twin,3,a",
        "scans/one.png,scans/two.png,a",
        "~nobody-here/one.png,3,a",
        pytest.param("x" * 5000 + ".png,3,a", id="long name"),
        '"scans/one.png,3,a',
        "scans/one.png,3,c",
    ],
)
def test_no_row_of_a_list_of_images_fails_the_reading_or_changes_another(line):
    for name, level in {"one": 100, "two": 200, "3": 3, "twin": 5, "other/twin": 6}.items():
        save_grey(f"scans/{name}.png", level)
    Path("list.csv").write_text(f"image,age,finding\n{line}\nscans/one.png,3,a\ntwo,3,B\n")
    assert usable_images("list.csv", label="finding") == [(100, "a", TRAIN), (200, "b", TRAIN)]
    Path("list.csv").write_text(f"image,age,finding\n{line}\n")
    assert usable_images("list.csv", label="finding") == []


def test_a_label_that_a_parquet_file_does_not_name_is_left_out():
    save_grey("one.png", 100)
    images = [{"bytes": Path("one.png").read_bytes()}] * 3
    features = {"info": {"features": {"label": {"names": ["a", "b"]}}}}
    table = pa.table({"image": images, "label": [-1, 1, 9]})
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(features)}), "x.parquet"
    )
    assert usable_images("x.parquet") == [(100, "b", TRAIN)]
