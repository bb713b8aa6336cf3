"""Labels as spreadsheets save them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pixserve
from pixserve.handlers.errors import SettingsError
from pixserve.handlers.models.labels import read_labels
from tests.viewer import CASES, DATA, needs_cases

LABEL = st.from_regex(r'[a-zü]{1,5}([,;] [a-z]{1,5}| "[a-z]{1,3}"| 7)?', fullmatch=True)


@needs_cases
@pytest.mark.parametrize("name", ["from_one.csv", "quoted.csv", "semicolon.csv"])
def test_the_reported_files(name):
    labels = CASES / "labels-from-spreadsheet" / name
    model = pixserve.load(DATA / "weights/mobilenet_v1_0.25_128_quant.tflite", labels=labels)
    assert model(DATA / "images/photos/coffee.png")[0]["label"] == "espresso"
    assert read_labels(labels)[1] == "tench, Tinca tinca"


@given(
    labels=st.lists(LABEL, min_size=2, max_size=9),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC]),
    first=st.sampled_from([0, 1]),
    columns=st.sampled_from(
        [("id", "label"), ("label", "id"), ("", "label"), ("id", "code", "label")]
    ),
    headed=st.booleans(),
    titles=st.lists(st.sampled_from([["Birds", ""], ["# Exported: 2024-05-01"]]), max_size=2),
    encoding=st.sampled_from(["utf-8-sig", "cp1252", "utf-16"]),
    random=st.randoms(),
)
def test_any_table_with_an_index(
    tmp_path_factory, labels, delimiter, quoting, first, columns, headed, titles, encoding, random
):
    rows = [{"id": n, "": n, "code": f"n{n}", "label": x} for n, x in enumerate(labels, first)]
    random.shuffle(rows)
    table = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    table.writerows(titles + [columns] * (headed or "code" in columns))
    table.writerows([row[column] for column in columns] for row in rows)
    path = tmp_path_factory.mktemp("labels") / "labels.csv"
    path.write_bytes((text.getvalue() + delimiter + "\r\n").encode(encoding))
    assert read_labels(path) == tuple(labels)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ('"a, b"\nc', ("a, b", "c")),
        ("sep=;\n0;a\n1;b", ("a", "b")),
        ("1: a, b\n2: c", ("a, b", "c")),
        ("0,a, b\n1,c", ("a, b", "c")),
        ("0.0,a\n1.0,b", ("a", "b")),
        ('0,"a\nb"\n1,c', ("a b", "c")),
        ("cat\ndog\nroute, 1\nroute, 2", ("cat", "dog", "route, 1", "route, 2")),
        ("0\n1\n2", ("0", "1", "2")),
        ("1.5 m\n2.5 m", ("1.5 m", "2.5 m")),
        ("1 euro\n2 euros\n5 euros", ("1 euro", "2 euros", "5 euros")),
    ],
)
def test_other_forms(tmp_path, text, labels):
    (tmp_path / "l.txt").write_text(text)
    assert read_labels(tmp_path / "l.txt") == labels


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("l.csv", "0,a\n2,b", "gap"),
        ("l.csv", "0,a\n1,b\nTotal,2", "'Total,2'"),
        ("l.csv", ";", "holds no label"),
        ("l.csv", "0,\n1,", "no labels"),
        ("l.json", '["a",\n"b",]', "line 2"),
        ("l.json", '{"0": "a", "2": "b"}', "no key '1'"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(SettingsError, match=cause):
        read_labels(tmp_path / name)
