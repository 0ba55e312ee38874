"""Measures of a model's responses, paired comparisons, and the report page."""

from ..core.measures import pass_at_k
from .comparison import Comparison, compare
from .results import Result, read_results
from .samples import Sample
from .statistics import interval, paired_difference

__all__ = ["Comparison", "Result", "Sample", "compare", "interval", "paired_difference", "pass_at_k", "read_results"]
