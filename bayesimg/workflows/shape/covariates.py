"""The design matrix of a table's covariates, and its row for given covariate values."""

from collections.abc import Sequence

from bayesimg.analyses.group.covariates import build_named_design
from bayesimg.analyses.group.design_checks import check_collinearity
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.subjects import find_singleton_levels, read_numeric_covariate
from bayesimg.io.tables import Table
from bayesimg.io.text import NUMBER_PATTERN
from bayesimg.logs import get_logger
from bayesimg.stats.design import Contrasts, check_design

log = get_logger(__name__)


class ShapeCovariates:
    """The numeric covariates and categorical factors in the `columns` of a table."""

    def __init__(self, table: Table, columns: Sequence[str]) -> None:
        names = [table.find_column(name) or name for name in columns]
        self._table = table
        self._numbers = {
            name: read_numeric_covariate(table, name) for name in names if table.is_numeric(name)
        }
        factors = {
            name: table.get_complete_strings(name) for name in names if name not in self._numbers
        }
        for name, cells in factors.items():
            for level in find_singleton_levels(cells):
                raise InputError(
                    f"{table.label}: only one subject has {name} {level!r}; check its spelling, or "
                    "select columns with `covariates`"
                )
        self.design = build_named_design(len(table), factors, self._numbers)
        self._levels = {
            name: [
                level
                for level in dict.fromkeys(cells)
                if f"{name}:{level}" in self.design.weights_by_name
            ]
            for name, cells in factors.items()
        }
        if len(table) <= (regressor_count := len(self.design.regressors)):
            raise InputError(
                f"{table.label}: {regressor_count} regressors need more than {len(table)} "
                "subjects; select columns with `covariates`"
            )
        check_design(self.design.matrix, table.label, self.design.regressors)

    def parse_contrasts(self, texts: Sequence[str]) -> Contrasts:
        """Parse contrasts. The defaults are each level against the first, and each covariate."""
        defaults = [
            f"{name}:{level} - {name}:{levels[0]}"
            for name, levels in self._levels.items()
            for level in levels[1:]
        ] + [*self._numbers]
        if not defaults:
            raise InputError(f"{self._table.label}: expected a covariate that varies, found none")
        design = self.design
        contrasts = design.parse_contrasts(texts or defaults, (), "`contrast`")
        check_collinearity(design.matrix, contrasts.weights, self._table.label, design.regressors)
        return contrasts

    def _compute_row_offset(self, name: str, value: str) -> Floats:
        """Return what one covariate's value adds to the mean row of the design."""
        weights = self.design.weights_by_name
        levels = {level.casefold(): level for level in self._levels.get(name, ())}
        if value.casefold() in levels:
            return weights[f"{name}:{levels[value.casefold()]}"] - weights["mean"]
        if levels or not (NUMBER_PATTERN.fullmatch(value) and abs(float(value)) < float("inf")):
            expected = " or ".join(levels.values()) or "a number"
            raise InputError(f"`at`: expected {expected} for {name}, found {value!r}")
        observed = self._numbers[name]
        if not (low := observed.min()) <= float(value) <= (high := observed.max()):
            log.warning("%s=%s is outside the subjects' range, %g to %g", name, value, low, high)
        return (float(value) - observed.mean()) * weights[name]

    def parse_design_row(self, assignments: str) -> Floats:
        """Return the design row for `NAME=VALUE,...`, with other covariates at their means."""
        row, unassigned = self.design.weights_by_name["mean"], [*self._levels, *self._numbers]
        for typed_name, _, value in (item.partition("=") for item in assignments.split(",")):
            if (name := self._table.find_column(typed_name)) is None or name not in unassigned:
                raise InputError(
                    f"`at`: expected NAME=VALUE, once, for any of {', '.join(unassigned)}; found "
                    f"{assignments!r}"
                )
            unassigned.remove(name)
            row = row + self._compute_row_offset(name, value.strip())
        return row
