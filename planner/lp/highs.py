"""A thin wrapper around the HiGHS solver, for `lp.master` and the lower bounds.

HiGHS is slow to load, so callers import this module only when they have a program to solve.
"""

from collections.abc import Sequence
from typing import Any

import highspy
import numpy as np
from numpy.typing import NDArray

from tensorway.planner.arrays import Floats, starts_of


class LinearProgram:
    """A minimisation over variables that are at least 0. Each solve starts from the last answer."""

    def __init__(self, lower: Floats, upper: Floats, method: str = "simplex") -> None:
        """Make one constraint row for each pair of a lower and an upper bound."""
        self._highs = highspy.Highs()
        self._highs.setOptionValue("output_flag", False)
        self._highs.setOptionValue("solver", method)
        self._highs.setOptionValue("parallel", "off")
        none = np.zeros(0, np.int32)
        self._highs.addRows(len(lower), lower, upper, 0, none, none, np.zeros(0))

    def add_columns(
        self, costs: Floats, column: NDArray[Any], row: NDArray[Any], value: Floats
    ) -> None:
        """Add one variable for each cost, with the matrix entries `(column, row, value)`.

        `column` is 0 for the first of the new variables.
        """
        count = len(costs)
        order = np.argsort(column, kind="stable")
        starts = starts_of(np.bincount(column, minlength=count))[:-1].astype(np.int32)
        lower, upper = np.zeros(count), np.full(count, np.inf)
        rows = row[order].astype(np.int32)
        self._highs.addCols(count, costs, lower, upper, len(rows), starts, rows, value[order])

    def limit_columns(self, columns: Sequence[int], most: float) -> None:
        count = len(columns)
        numbers = np.array(columns, np.int32)
        self._highs.changeColsBounds(count, numbers, np.zeros(count), np.full(count, most))

    def solve(self) -> tuple[Floats, Floats] | None:
        """Return the variables and the rows' dual values, or None if no optimum was found."""
        self._highs.run()
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return None
        solution = self._highs.getSolution()
        return np.array(solution.col_value), np.array(solution.row_dual)
