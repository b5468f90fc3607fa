"""A design from named covariates, and contrasts written in their names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.stats.design import Contrasts, parse_contrasts


@dataclass(frozen=True, eq=False)
class NamedDesign:
    """A design, with the regressor weights of each name that a contrast may use."""

    matrix: Floats
    regressors: list[str]
    groups: Integers
    weights_by_name: dict[str, Floats]

    def parse_contrasts(
        self, t_texts: Sequence[str], f_texts: Sequence[str], label: str
    ) -> Contrasts:
        """Parse contrasts such as `patients - controls`."""
        named = parse_contrasts(t_texts, f_texts, list(self.weights_by_name), label)
        weights = named.weights @ np.array(list(self.weights_by_name.values()))
        # Rounding error must not give a non-zero weight to another variance group.
        weights[np.abs(weights) < 1e-12 * np.abs(named.weights).max(axis=1, keepdims=True)] = 0
        return replace(named, weights=weights)


def _build_indicators(cells: Sequence[str]) -> dict[str, Floats]:
    """Return each level's indicator column. Levels are case-insensitive."""
    folded = np.array([cell.casefold() for cell in cells])
    first_indices = np.sort(np.unique(folded, return_index=True)[1])
    return {cells[index]: (folded == folded[index]).astype(float) for index in first_indices}


def build_named_design(
    subject_count: int,
    factors: Mapping[str, Sequence[str]],
    numeric_covariates: Mapping[str, Floats],
    *,
    separate: bool = False,
) -> NamedDesign:
    """Build a design with a mean for each level of the first factor, and centred covariates.

    In a contrast, `mean` is the sample mean, a level is its adjusted mean, and a numeric covariate
    is its slope. If `separate`, the first factor's levels are variance groups with separate slopes.
    """
    levels = {name: _build_indicators(cells) for name, cells in factors.items()}
    first_factor, *other_factors = levels or [""]
    cell_means = levels.get(first_factor, {"mean": np.ones(subject_count)})
    slopes = {
        f"{name}:{level}": column
        for name in other_factors
        for level, column in [*levels[name].items()][1:]
    }
    slopes |= numeric_covariates
    group_indicators = (
        {f"{level}:": column for level, column in cell_means.items()}
        if separate
        else {"": np.ones(subject_count)}
    )
    columns = [*cell_means.items()] + [
        (prefix + name, (values - values.mean()) * members)
        for name, values in slopes.items()
        for prefix, members in group_indicators.items()
    ]
    identity = np.eye(len(columns))
    mean = np.array([column.mean() for column in cell_means.values()]) @ identity[: len(cell_means)]
    slope_weights = identity[len(cell_means) :].reshape(
        len(slopes), len(group_indicators), len(identity)
    )
    group_fractions = np.array([members.mean() for members in group_indicators.values()])
    average = dict(zip(slopes, group_fractions @ slope_weights, strict=True))

    means = {
        (first_factor, level): identity[k] for k, level in enumerate(levels.get(first_factor, ()))
    }
    for name in other_factors:
        coded = {level: average[f"{name}:{level}"] for level in [*levels[name]][1:]}
        reference_mean = mean - sum(
            levels[name][level].mean() * slope for level, slope in coded.items()
        )
        means |= {(name, level): reference_mean + coded.get(level, 0) for level in levels[name]}
    weights_by_name = {"mean": mean} | {name: average[name] for name in numeric_covariates}
    name_counts = Counter(
        name.casefold() for name in (*weights_by_name, *(level for _, level in means))
    )
    # A level that is numeric, or occurs in two factors, must be qualified by its factor's name.
    weights_by_name |= {
        level: weights
        for (_, level), weights in means.items()
        if name_counts[level.casefold()] == 1 and not level.replace(".", "").lstrip("-").isdigit()
    }
    weights_by_name |= {f"{name}:{level}": weights for (name, level), weights in means.items()}
    weights_by_name |= {
        prefix + name: slope_weights[k, group_index]
        for k, name in enumerate(slopes)
        for group_index, prefix in enumerate(group_indicators)
        if name in numeric_covariates
    }
    return NamedDesign(
        np.column_stack([column for _, column in columns]),
        [name for name, _ in columns],
        np.argmax(list(group_indicators.values()), axis=0),
        weights_by_name,
    )


def check_within_subject(
    design: NamedDesign, contrasts: Contrasts, subjects: Sequence[str], label: str
) -> None:
    """Reject a contrast that involves subjects' means, whose variance a paired design omits."""
    keys = np.array(subjects)
    indicators = keys[:, None] == np.unique(keys)
    row_weights = contrasts.weights @ np.linalg.pinv(design.matrix)
    for name, weights in zip(contrasts.names, row_weights, strict=True):
        if np.abs(weights @ indicators).sum() > 1e-6 * np.abs(weights).sum():
            raise InputError(
                f"{label}: with the subjects as a factor, expected within-subject contrasts such "
                f"as 'after - before', found {name!r}; for that, pool each subject's rows first "
                "with `runmode=fe`"
            )
