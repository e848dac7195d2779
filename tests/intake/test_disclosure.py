import numpy as np
import pytest
from intake.pooling import patients

import fedkeel as fk
from fedkeel.engines.federation import LocalFederation
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.files import SiteError
from fedkeel.tables.site.source import open_node
from fedkeel.tables.study import Study


class Overheard(LocalFederation):
    said = ""

    def replies(self, client, message):
        replies = list(super().replies(client, message))
        self.said += repr(replies)
        return replies


def disclosed(formula, table, site=None, **options):
    seen = []
    agree(LocalFederation(open_node(table, "node", site, guard=seen.append)), Study.of(formula, **options))
    return seen


def test_the_guard_sees_each_request_once_for_the_whole_node():
    table = patients()
    survey, moments = disclosed("y ~ age + arm:town", table, "stage", where="bmi > 20")
    kept = table[table.bmi > 20]
    assert (survey.purpose, moments.purpose) == ("survey", "moments")
    assert (moments.rows, moments.parameters) == (len(kept), 7)
    assert set(survey.columns) == {"y", "age", "arm", "town", "bmi"}
    assert survey.cells["arm:town"] == tuple(sorted(kept.groupby(["arm", "town"]).size()))
    assert survey.singled_out["bmi > 20"] == 120 - len(kept)


def test_the_guard_counts_the_rows_of_each_spelling_of_a_code():
    survey, _ = disclosed("y ~ C(dx)", patients().assign(dx=["0071"] + ["071"] * 119))
    assert survey.cells["C(dx)"] == (1, 119)


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("I(bmi == 99.5)", {}),
        ("I(age * (bmi > 99) + stage)", {}),
        ("exp(-(bmi - 99.5) ** 2)", {}),
        ("bs(bmi, knots=[90], degree=1, lower_bound=0, upper_bound=100)", {}),
        ("age", {"where": "bmi < 99"}),
        ("bmi", {"missing": "bmi=99.5"}),
        ("bmi", {"recode": "bmi:99.5=30"}),
    ],
)
def test_any_way_of_setting_one_patient_apart_is_shown_to_the_guard(terms, options):
    table = patients()
    table.loc[7, "bmi"] = 99.5
    assert 1 in disclosed(f"y ~ {terms}", table, **options)[-1].singled_out.values()


def test_an_ordinary_formula_sets_nobody_apart():
    for disclosure in disclosed("y ~ log(age) * bmi + poly(age, 2) + scale(bmi)", patients()):
        assert min(disclosure.singled_out.values()) > 10


def test_no_reply_holds_a_patients_value_even_from_a_hospital_of_one():
    table = patients().assign(ward=["a"] + ["b"] * 119)
    table.loc[0, ["bmi", "y"]] = 87.654321, 12.345678
    federation = Overheard(open_node(table, "node", "ward", guard=lambda _: None))
    agree(federation, Study.of("y ~ bmi + poly(age, 2) + arm"))
    fk.describe(federation)
    assert "87.65432" not in federation.said
    assert "12.34567" not in federation.said


def test_a_guarded_node_describes_no_rare_level_and_no_small_cell():
    table, seen = patients(), []
    table.loc[0, "arm"] = "marker"
    federation = Overheard(open_node(table, "node", guard=seen.append))
    by_town, by_arm = fk.describe(federation, by="town"), fk.describe(federation, by="arm")
    assert "marker" not in federation.said
    assert min(count for disclosure in seen for counts in disclosure.cells.values() for count in counts) >= 5
    assert "(rare levels)" in by_town.text()
    assert by_arm.groups == ("drug", "placebo", "usual care")


def test_a_column_that_is_not_allowed_cannot_be_reached():
    federation = LocalFederation(open_node(patients(), "node", allowed=["y", "AGE"]))
    assert agree(federation, Study.of("y ~ .")).columns == ("Intercept", "age")
    for study in (
        Study.of("y ~ bmi"),
        Study.of("y ~ x", rename="bmi=x"),
        Study.of("y ~ age", where="bmi > 1"),
    ):
        with pytest.raises(SiteError, match="has no column"):
            agree(federation, study)


def test_renaming_cannot_make_sites_of_another_columns_values():
    federation = LocalFederation(open_node(patients(), "node", "town"))
    design = agree(federation, Study.of("y ~ 1", rename="town=x,age=town"))
    assert [flow.site for flow in design.sites] == ["Genève", "Zürich"]


def test_the_analyst_cannot_move_a_guarded_nodes_header(tmp_path):
    patients().to_csv(path := tmp_path / "a.csv", index=False)
    federation = LocalFederation(open_node(path, guard=lambda _: None))
    design = agree(federation, Study.of("y ~ age", header_line=9))
    assert design.centres[1] == pytest.approx(np.mean(patients().age))
