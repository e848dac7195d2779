import codecs
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from intake.pooling import agreed, patients, stacked

import fedkeel as fk
from fedkeel.tables.files import Reading, SiteError, read_table

FORMULA = "y ~ age + bmi + arm + C(stage) + town"
CLEAN = patients(60)
CLEAN.loc[[3, 40], "bmi"] = np.nan


def csv(frame=CLEAN, **options):
    return frame.to_csv(**{"index": False} | options)


def assert_clean(sites, **options):
    _, expected, outcome = stacked(FORMULA, CLEAN)
    design, X, y = stacked(FORMULA, sites, **options)
    assert design.rows_dropped == 2
    pd.testing.assert_frame_equal(X, expected)
    np.testing.assert_allclose(y, outcome)


TEXTS = {
    "tabs": csv(sep="\t"),
    "pipes": csv(sep="|"),
    "spaces": csv(sep=" ", na_rep="NA"),
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "excel's separator hint": "sep=;\n" + csv(sep=";"),
    "a title": "Study export, March\n\nWard 3\n" + csv(),
    "a padded title": "Study export,,,,,\n,,,,,\n" + csv(),
    "empty rows": csv().replace("\n", "\n\n,,,,,\n  \n", 5),
    "a footnote": csv() + "\nSource: the registry\n",
    "units": csv().replace("\n", "\nyears,kg/m2,,,,mmHg\n", 1),
    "a code fence": "```csv\n" + csv() + "```\n",
    "padding with NUL": csv().replace("drug", "drug\0\0"),
    "totals": csv() + f"{CLEAN.age.sum()},,Total,,,\n",
    "old mac line ends": csv(lineterminator="\r"),
    "windows line ends": csv(lineterminator="\r\n"),
    "padding": csv().replace(",", " , "),
    "trailing separators": csv().replace("\n", ",\n"),
    "an index": csv(index=True),
    "row names": csv(index=True)[1:],
    **{f"missing as {mark}": csv(na_rep=mark) for mark in ("?", "NA", ".", "-", "N/A")},
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_as_people_save_it_gives_the_clean_design(form, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(TEXTS[form].encode())
    assert_clean(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_usual_encodings_need_no_option(encoding, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(csv().encode(encoding))
    assert_clean(path)


def test_another_encoding_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(csv().encode("mac_roman"))
    assert_clean(path, encoding="mac-roman")


@given(st.lists(st.text("aeéüñßøÅÉ€ł±µ°", min_size=1, max_size=8), min_size=1, max_size=4))
def test_utf8_is_never_taken_for_another_encoding(tmp_path_factory, words):
    path = tmp_path_factory.getbasetemp() / "words.csv"
    path.write_bytes(("x,word\n" + "".join(f"1,{word}\n" for word in words)).encode())
    assert read_table(path).frame.word.tolist() == words


def write_spss(path):
    pytest.importorskip("pyreadstat").write_sav(CLEAN, str(path))


def write_stata(path):
    CLEAN.astype({"arm": "category"}).to_stata(path, write_index=False, version=118)


def write_sas(path):
    pytest.importorskip("pyreadstat").write_xport(CLEAN, str(path))


WRITERS = {
    **{f"a.csv.{kind}": lambda path: CLEAN.to_csv(path, index=False) for kind in ("gz", "bz2", "xz", "zip")},
    "a.xlsx": lambda path: CLEAN.to_excel(path, index=False, startrow=2, startcol=1),
    "a.parquet": CLEAN.to_parquet,
    "a.dta": write_stata,
    "a.sav": write_spss,
    "a.xpt": write_sas,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_clean_design(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_clean(tmp_path / name)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "a.parquet", "a.dta", "a.sav", "a.zip", "a.csv"])
def test_a_damaged_file_is_refused_by_name(name, tmp_path):
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(SiteError, match=name):
        read_table(tmp_path / name)


def test_a_workbook_of_several_tables_needs_its_sheet_chosen(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        CLEAN.head(9).to_excel(book, sheet_name="Pilot", index=False)
        CLEAN.to_excel(book, sheet_name="Main", index=False)
    with pytest.raises(SiteError, match="--sheet: Pilot, Main"):
        agreed(FORMULA, path)
    assert_clean(path, sheet="main")
    assert_clean(path, sheet=2)


def test_sites_may_differ_in_order_case_and_spacing():
    other = CLEAN[40:].iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()}")
    other[" ARM"] = other[" ARM"].str.title().str.replace(" ", "  ") + " "
    assert_clean([CLEAN[:40], other])
    assert stacked("y ~ . - Town", [CLEAN[:40], other])[1].equals(
        stacked("y ~ . - town", [CLEAN[:40], CLEAN[40:]])[1]
    )


def test_a_file_without_a_header_needs_names_and_one_with_keeps_its_own(tmp_path):
    (bare := tmp_path / "bare.csv").write_bytes(csv(CLEAN[:30], header=False).encode())
    (named := tmp_path / "named.csv").write_bytes(csv(CLEAN[30:].iloc[:, ::-1]).encode())
    with pytest.raises(SiteError, match=r"bare.csv, line 1 .* no header.*--columns"):
        agreed(FORMULA, [bare, named])
    with pytest.raises(SiteError, match="has 6 columns, but --columns names 2"):
        agreed(FORMULA, [bare, named], columns="age,bmi")
    assert_clean([bare, named], columns=list(CLEAN))


@pytest.mark.parametrize(
    ("text", "point", "comma"), [('x,y\n"1,234",1\n5,2\n', 1234, 1.234), ("x;y\n1.234;1\n5;2\n", 1.234, 1234)]
)
def test_a_mark_that_could_be_decimal_or_thousands_is_never_guessed(text, point, comma, tmp_path):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(SiteError, match=r"line 2: .* --decimal"):
        agreed("y ~ x", path)
    assert stacked("y ~ x", path, decimal=".")[1].x[0] == pytest.approx(point)
    assert stacked("y ~ x", path, decimal=",")[1].x[0] == pytest.approx(comma)


def test_a_typo_is_placed_by_the_line_that_an_editor_shows(tmp_path):
    rows = "".join(f"{age},1,ok\n" for age in range(20, 50))
    (path := tmp_path / "a.csv").write_text(f'Title\n\nage,y,note\n61,2,"two\nlines"\n\n12o,3,ok\n{rows}')
    with pytest.raises(SiteError, match=r'a.csv, line 7: "12o" in column age is not a number') as refusal:
        agreed("y ~ age", path)
    assert "12o" not in refusal.value.public
    assert str(tmp_path) not in refusal.value.public


@pytest.mark.parametrize("position", [5, 400])
def test_a_row_with_too_many_cells_is_refused_by_its_line(position, tmp_path):
    lines = csv(patients(500)).splitlines()
    lines[position] = "7," + lines[position]
    (path := tmp_path / "a.csv").write_bytes("\n".join(lines).encode())
    with pytest.raises(SiteError, match=f"line {position + 1}"):
        read_table(path)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "is empty"), (codecs.BOM_UTF8, "is empty"), (b"x,y\n", "no rows")]
)
def test_an_empty_site_is_refused_by_name(content, cause, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(SiteError, match=rf"a.csv.*{cause}"):
        agreed("y ~ age", [CLEAN, path])


def test_libsvm_is_read_as_scikit_learn_writes_it(tmp_path):
    from sklearn.datasets import dump_svmlight_file

    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 6)) * (rng.random((30, 6)) < 0.4), rng.choice([-1, 1], 30)
    with gzip.open(path := tmp_path / "a.gz", "wb") as file:
        dump_svmlight_file(X, y, file, zero_based=False, comment="made up")
    features, labels = fk.read_libsvm(path, features=7)
    np.testing.assert_allclose(features.toarray(), np.column_stack([X, np.zeros(30)]))
    np.testing.assert_array_equal(labels, y > 0)
    (path := tmp_path / "b.txt").write_text("1 1:2\n-1 2;3\n")
    with pytest.raises(fk.InputError, match='line 2: "2;3"'):
        fk.read_libsvm(path)


def test_the_original_heart_files_give_the_tidied_ones_design(data):
    tidied = sorted(data.glob("heart/*.csv"))
    names = list(pd.read_csv(tidied[0]))[:-1]
    terms = "~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"
    design, X, y = stacked(f"I(num > 0) {terms}", sorted(data.glob("as_saved/uci_heart/*")), columns=names)
    _, expected, outcome = stacked(f"disease {terms}", tidied)
    pd.testing.assert_frame_equal(X, expected)
    np.testing.assert_array_equal(y, outcome)
    assert (design.rows, design.rows_dropped) == (854, 66)


def test_real_exports_are_read(data):
    farms = read_table(data / "as_saved/landwirtschaft_bundeslaender.csv").frame
    assert farms.iloc[0, :2].tolist() == ["Baden-Württemberg", 44.5]
    weeks = read_table(data / "as_saved/Klinische_Aspekte.xlsx", Reading(sheet="1")).frame
    assert (len(weeks), weeks["Fälle gesamt"].iloc[0]) == (106, 901)
    for suffix in ("dta", "sav", "sas7bdat"):
        assert read_table(data / f"as_saved/sample.{suffix}").frame.mychar.tolist() == list("abcde")


def test_none_is_a_level(data):
    federation, design = agreed("mort ~ pupil + motor_score", data / "tbi.csv", "name")
    assert {"pupil[T.None]", "motor_score[T.3]", "motor_score[T.5/6]"} < set(design.columns)
    assert (design.rows, federation.ledger.exchanges) == (11022, 2)


@pytest.mark.parametrize("position", [1, 400, 500])
def test_a_line_that_has_lost_a_cell_is_refused_by_its_line(position, tmp_path):
    lines = csv(patients(500)).splitlines()
    lines[position] = lines[position].partition(",")[2]
    (path := tmp_path / "a.csv").write_bytes("\n".join(["Title", *lines]).encode())
    with pytest.raises(SiteError, match=f"line {position + 2} has 5 cells where the others have 6"):
        read_table(path)


def test_a_file_may_leave_out_all_its_empty_last_cells(tmp_path):
    text = csv(CLEAN.assign(note=["two\nlines", None, None] * 20)).replace(",\n", "\n")
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    assert_clean(path)
    assert read_table(path).notes[0].startswith("40 lines end early")


@pytest.mark.parametrize("quoted", ["plain", '"a, b"', '"two\nlines"'])
def test_a_short_line_is_found_whatever_the_other_cells_hold(tmp_path, quoted):
    lines = [f"{row},{quoted},{row % 5 or ''}" for row in range(40)]
    (path := tmp_path / "a.csv").write_text("\n".join(["id,note,dose", *lines]))
    assert fk.fit("id ~ dose", path).rows == 32
    path.write_text("\n".join(["id,note,dose", *lines[:7], "7,3", *lines[8:]]))
    with pytest.raises(fk.InputError, match="has 2 cells where the others have 3"):
        fk.fit("id ~ dose", path)


def test_decimal_commas_in_one_column_do_not_settle_another_or_drop_its_zeros(tmp_path):
    lines = [f"{row},5\t1,{row:03}\t{['07', '7', '8'][row % 3]}" for row in range(30)]
    (path := tmp_path / "a.tsv").write_text("\n".join(["dose\tcost\tward", *lines]))
    assert len(fk.fit("dose ~ C(ward)", path).params) == 3
    with pytest.raises(fk.InputError, match="decimal mark or a thousands mark"):
        fk.fit("dose ~ cost", path)
