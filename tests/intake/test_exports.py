"""Layouts and encodings that exports have, files that are too large, and files that we write."""

import bz2
import gzip
import io
import lzma
import resource
import signal
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from intake.pooling import patients

import fedkeel as fk
from fedkeel.tables.export import write_csv
from fedkeel.tables.files import Reading, SiteError, packed, read_table

TABLE = patients(30)[["arm", "age", "bmi"]]
TEXT = TABLE.to_csv(index=False)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_table(path, expected=TABLE):
    pd.testing.assert_frame_equal(read_table(path).frame.reset_index(drop=True), expected, check_dtype=False)


def below_header(lines):
    return TEXT.replace("\n", f"\n{lines}\n", 1)


LAYOUTS = {
    "comments as wide as the table": "#Arm,Age in years,BMI\n#STRING,NUMBER,NUMBER\n#1,1,1\n" + TEXT,
    "one wide comment": "# made by,the registry,in March\n" + TEXT,
    "wider comments": "# a; b; c, d, e, f, g\n" * 40 + "\n" + TEXT,
    "hundreds of comments": "## field=value\n" * 500 + TEXT,
    "slashes": "// arm,years,kg\n" + TEXT,
    "questions": below_header(
        'Which arm?,"1. How old are you?",Body mass\n{"Id":"Q1"},{"Id":"Q2"},{"Id":"Q3"}'
    ),
    "types and units": below_header("text,integer,decimal\n\n,years,10^9/L"),
    "one unit": below_header(",years,"),
    "a stray word": TEXT + ",,\n" * 5000 + ",x,\n",
    "a stray number": TEXT + "\n" * 300 + ",,17\n",
}


@pytest.mark.parametrize("form", LAYOUTS)
def test_what_surrounds_a_table_is_left_out(form, tmp_path):
    (path := tmp_path / "a.csv").write_text(LAYOUTS[form])
    frame = read_table(path).frame.reset_index(drop=True).astype({"age": int})
    pd.testing.assert_frame_equal(frame, TABLE)


@pytest.mark.parametrize(
    "text",
    [
        "#,age\n" + "".join(f"{i},{40 + i}\n" for i in range(9)),
        "#id,age\n" + "".join(f"#{i},{40 + i}\n" for i in range(9)),
        "# made in March\n#id,age\n" + "".join(f"{i},{40 + i}\n" for i in range(9)),
        "# id age\n" + "".join(f"{i} {40 + i}\n" for i in range(9)),
        "#id,age\n" + "a,old\n" * 9,
        "id,age\np0,refused\n" + "".join(f"p{i},{40 + i}\n" for i in range(1, 9)),
        "crp,age\n<5,>89\n" + "".join(f"{i},{40 + i}\n" for i in range(1, 9)),
    ],
)
def test_no_patient_is_taken_for_a_comment_or_a_description(text, tmp_path):
    (path := tmp_path / "a.csv").write_text(text)
    frame = read_table(path).frame
    assert (len(frame), frame.columns[1]) == (9, "age")


def test_lines_and_cells_may_be_long(tmp_path):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 9000)).round(12)).add_prefix("g")
    for table in (wide, TABLE.head(12).assign(note=["word, " * 60_000, "short"] * 6)):
        table.to_csv("a.csv", index=False)
        assert read_table("a.csv").frame.shape == table.shape


def test_merged_cells_hold_for_all_that_they_cover():
    book = openpyxl.Workbook()
    cells = [["Trial"], [], [None, "arm", "pressure"], [None, None, "left", "right"]]
    for row in [*cells, [None, "A", 1, 2], [None, None, 3], [None, "B", 5, 6], [None, None, 7, 8]]:
        book.active.append(row)
    for merged in ("A1:D1", "B3:B4", "C3:D3", "B5:B6", "B7:B8", "C6:D6"):
        book.active.merge_cells(merged)
    book.save("a.xlsx")
    assert_table("a.xlsx", pd.DataFrame({"arm": list("AABB"), "left": [1, 3, 5, 7], "right": [2, 3, 6, 8]}))


@pytest.mark.parametrize("name", ["a.xlsx", "a.ods"])
def test_the_merged_index_that_pandas_writes_is_filled(name):
    table = TABLE.sort_values("arm", ignore_index=True)
    table.set_index(["arm", "age"]).to_excel(name)
    assert_table(name, table)


@pytest.mark.parametrize("cell", ["A1048576", "C900", "H50000"])
def test_a_stray_cell_far_below_a_sheet_is_no_row(cell):
    TABLE.to_excel("a.xlsx", index=False, startrow=3)
    book = openpyxl.load_workbook("a.xlsx")
    book.active[cell] = 7
    book.save("a.xlsx")
    assert_table("a.xlsx")
    assert read_table("a.xlsx").place(0) == "a.xlsx, row 5"


@given(st.lists(st.text(st.characters(categories=["L", "Sm"], min_codepoint=160), min_size=1), min_size=1))
def test_valid_utf8_is_utf8_whatever_other_sites_use(tmp_path_factory, words):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(("x,word\n1,a\n" + "".join(f"1,{word}\n" for word in words)).encode())
    for encoding in (None, "cp1250"):
        assert read_table(path, Reading(encoding=encoding)).frame.word.tolist() == ["a", *words]


def test_a_wrong_encoding_is_refused(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("x,town\n1,Zürich\n".encode("cp1252"))
    for encoding in ("utf-8", "klingon"):
        with pytest.raises(SiteError, match=encoding):
            read_table(path, Reading(encoding=encoding))


def test_the_encoding_reaches_stata_files():
    pd.DataFrame({"town": ["Łódź".encode("cp1250").decode("latin-1")]}).to_stata("a.dta", version=114)
    assert read_table("a.dta", Reading(encoding="cp1250")).frame.town.tolist() == ["Łódź"]


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", content)
    return file.getvalue()


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped, "xlsx": zipped}


@pytest.mark.parametrize("kind", [*PACKERS, "parquet"])
def test_a_file_that_unpacks_past_the_limit_is_refused(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "ALWAYS_ALLOWED", 2**20)
    path = tmp_path / f"a.{kind}"
    if kind == "parquet":
        pq.write_table(pa.table({"x": np.zeros(10**6)}), path)
    else:
        path.write_bytes(PACKERS[kind](b"0" * 2**21))
    with pytest.raises(SiteError, match="limit of 1 MiB"):
        read_table(path)


def test_texts_in_parquet_keep_their_values():
    table = TABLE.assign(a=TABLE.arm.astype("string"), b=TABLE.arm.astype("string[pyarrow]"), c=None)
    table.set_index("arm").to_parquet("a.parquet")
    frame = read_table("a.parquet").frame
    assert frame.arm.tolist() == frame.a.tolist() == frame.b.tolist() == TABLE.arm.tolist()


@pytest.fixture
def fill_disk():
    """Lets no file grow past 200 bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def attempt(write):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    yield attempt
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.csv.xz"])
def test_a_full_disk_keeps_the_earlier_file(name, fill_disk, tmp_path):
    write_csv(TABLE, name)
    fill_disk(lambda: write_csv(patients(500), name))
    assert_table(name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_full_disk_keeps_the_earlier_fit(fill_disk, tmp_path):
    fk.fit("age ~ bmi", TABLE).save("model")
    earlier, fit = {path: path.read_bytes() for path in tmp_path.glob("model/*")}, fk.fit("age ~ arm", TABLE)
    fill_disk(lambda: fit.save("model"))
    assert {path: path.read_bytes() for path in tmp_path.glob("model/*")} == earlier


def test_libsvm_shards_agree_or_are_refused(tmp_path):
    def read(text, **options):
        (path := tmp_path / "a.svm").write_text(text)
        X, y = fk.read_libsvm(path, **options)
        return X.toarray().tolist(), y.tolist()

    assert read("1 1:5\n2 2:6\n") == ([[5, 0], [0, 6]], [0, 1])
    assert read("1 1:5\n", features=2, labels=[1, 2], zero_based=True) == ([[0, 5]], [0])
    assert read("+1 1:5\n", features=2) == ([[5, 0]], [1])
    assert read("-1 2:5\n", features=2) == ([[0, 5]], [0])
    for text, options, cure in [
        ("1 1:5\n3 2:6\n", {"features": 2}, "labels="),
        ("1 1:5\n", {}, "labels="),
        ("3 1:5\n", {"labels": [1, 2]}, "label 3"),
        ("1 0:5\n", {"features": 2}, "zero_based"),
    ]:
        with pytest.raises(fk.InputError, match=cure):
            read(text, **options)
