"""Files as people save them, read into one kind of table."""

from fedkeel.tables.files.formats import read_table
from fedkeel.tables.files.libsvm import read_libsvm
from fedkeel.tables.files.sheet import Reading, Sheet, SiteError

__all__ = ["Reading", "Sheet", "SiteError", "read_libsvm", "read_table"]
