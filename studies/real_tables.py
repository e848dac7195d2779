"""The public multi-site tables that the stability studies draw on, as problems on standardised columns."""

from pathlib import Path

from fedkeel.tables.site.source import open_sites
from fedkeel.tables.specify import specify
from fedkeel.tables.study import Study

TABLES = {
    "heart": ("heart", None, "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak", None),
    "burn": ("burn1000.csv", "facility", "death ~ age + gender + race + tbsa + inh_inj + flame", None),
    "indo": ("indo_rct.csv", "site", "outcome ~ age + risk + gender + pep + rx", None),
    "medpar": ("medpar.csv", "provnum", "los ~ hmo + white + age80 + C(type)", "poisson"),
    "math": ("math_achieve.csv", "School", "MathAch ~ Minority + Sex + SES + MEANSES", None),
    "tbi": ("tbi.csv", "name", "mort ~ age + type + hypox + hypots + tsah", None),
    "lung": ("lung.csv", "inst", "Surv(time, status == 2) ~ age + sex + `ph.karno`", None),
}


def load(folder, name):
    file, site, formula, family = TABLES[name]
    path = Path(folder) / file
    study = Study.of(formula, family=family)
    files = sorted(path.glob("*.csv")) if path.is_dir() else [path]
    return specify(open_sites(files, site, study), study).problem()
