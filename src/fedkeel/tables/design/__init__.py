"""From each site's table to its rows of the design matrix that the pooled table would give."""

from fedkeel.tables.design.agreement import agree
from fedkeel.tables.design.design import Design
from fedkeel.tables.design.disclosure import Disclosure
from fedkeel.tables.design.flow import Flow
from fedkeel.tables.design.source import Source, open_node, open_sites
from fedkeel.tables.design.study import Study
from fedkeel.tables.files import SiteError

__all__ = [
    "Design",
    "Disclosure",
    "Flow",
    "SiteError",
    "Source",
    "Study",
    "agree",
    "open_node",
    "open_sites",
]
