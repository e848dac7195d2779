"""Files as people save them, read into one kind of table."""

from fedkeel.tables.files.formats import read_table
from fedkeel.tables.files.libsvm import read_libsvm
from fedkeel.tables.files.sheet import Reading, RequestError, Sheet, SiteError

__all__ = ["Reading", "RequestError", "Sheet", "SiteError", "read_libsvm", "read_table"]
