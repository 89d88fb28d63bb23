"""What the pages need to know about a kind of labels."""

import abc
from collections.abc import Sequence
from types import ModuleType

from tfloop.analysis.evaluation import Evaluation
from tfloop.analysis.scores import Scores
from tfloop.report.markup import Html

LISTED_ROWS = 10  # How many rows a table of the worst clips or classes has.


class Presenter(abc.ABC):
    """Makes the sections of the pages that suit one kind of labels.

    The methods get the module `report.plots` as `plots`, since it needs matplotlib.

    Attributes:
        means: The page's term for the metrics' averages over classes, such as "Macro means".
    """

    means: str

    @abc.abstractmethod
    def sections(self, evaluation: Evaluation, plots: ModuleType | None) -> list[Html]:
        """Returns the sections about an evaluation. If `plots` is None, they have only tables."""

    def comparison_sections(
        self, a: Sequence[Scores], b: Sequence[Scores], plots: ModuleType
    ) -> list[Html]:
        """Returns sections that plot the runs of sides A and B together; by default none."""
        return []
