"""A baseline table across sites, with small cells suppressed."""

from fedkeel.tables.describe.baseline import Baseline
from fedkeel.tables.describe.pooling import describe, describe_study

__all__ = ["Baseline", "describe", "describe_study"]
