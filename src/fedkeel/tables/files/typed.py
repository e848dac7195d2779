"""Formats that store their columns' names and types: Parquet, Stata, SPSS and SAS."""

import codecs
import io

import pandas as pd

from fedkeel.tables.files.cells import tidy
from fedkeel.tables.files.packed import Unpacked
from fedkeel.tables.files.sheet import Labelled

PARQUET = {".parquet", ".pq"}
PYREADSTAT = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
CELL_BYTES = 4  # what a cell counts for towards the limit on unpacking


def read_parquet(file: Unpacked) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    about = pq.read_metadata(io.BytesIO(file.content))
    groups = [about.row_group(index) for index in range(about.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(about.num_columns)]
    file.limit.check(sum(max(c.total_uncompressed_size, CELL_BYTES * c.num_values) for c in chunks))
    schema = pq.read_schema(io.BytesIO(file.content))
    # A text that many rows share is held once.
    texts = [column.name for column in schema if column.type in (pa.string(), pa.large_string())]
    frame = pq.ParquetFile(io.BytesIO(file.content), read_dictionary=texts).read().to_pandas()
    frame = frame.reset_index() if all(frame.index.names) else frame
    # A dictionary lists its values as they appear, unless it is ordered or a category of pandas or R.
    has_factors = bool({b"pandas", b"r"} & set(schema.metadata or ()))
    for name in frame.select_dtypes("category"):
        if name in texts or not (has_factors or frame[name].cat.ordered):
            frame[name] = frame[name].astype(object)
    return frame


def read_labelled(file: Unpacked, encoding: str | None) -> tuple[pd.DataFrame, dict[str, Labelled]]:
    """The table as its own program shows it, and the codes behind its labels."""
    import pyreadstat

    read = getattr(pyreadstat, PYREADSTAT[file.suffix])
    if encoding:  # as iconv spells it
        encoding = codecs.lookup(encoding).name.replace("_", "-").replace("mac-roman", "macintosh")
    if file.suffix != ".xpt":
        meta = read(io.BytesIO(file.content), encoding=encoding, metadataonly=True)[1]
        file.limit.check(CELL_BYTES * (meta.number_rows or 0) * meta.number_columns)
    frame, meta = read(io.BytesIO(file.content), encoding=encoding)
    singles = [name for name, kind in meta.readstat_variable_types.items() if kind == "float"]
    frame = frame.astype({name: "float32" for name in singles if frame[name].dtype == float})
    labelled = {}
    for name, given in meta.variable_value_labels.items():
        is_text = meta.readstat_variable_types[name] == "string"
        codes = frame[name].replace("", None) if is_text else frame[name]
        # Among numbers, a text such as Stata's .a names a kind of missing value.
        labels = {code: given[code] for code in sorted(c for c in given if isinstance(c, str) == is_text)}
        labelled[tidy(name)] = Labelled(codes, labels)
        if labels and codes.dropna().isin(list(labels)).all():
            frame[name] = pd.Categorical(codes.map(labels), categories=list(dict.fromkeys(labels.values())))
    return frame, labelled
