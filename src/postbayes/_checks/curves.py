"""Judge a smooth by the height of its curve at a few places, since its coefficients mean little one by one."""

import numpy as np

from postbayes._models.problem import Problem

_PERCENTILES = (5, 25, 50, 75, 95)


def with_curves(problem: Problem, names: list[str], jacobian: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The parameters and their Jacobian, with each curve's heights in place of its smooth's coefficients."""
    if problem.regression is None or not problem.smooths:
        return names, jacobian
    design, by_name = problem.regression.design, dict(zip(names, jacobian, strict=True))
    x = design.build(problem.data.table, response=False).x[problem.units.present]
    for term in problem.smooths:
        columns = x[:, [design.names.index(name) for name in term.columns]]
        columns = columns[columns.any(axis=1)]  # A smooth by a factor is 0 in the other levels.
        places = np.argsort(columns[:, 0])[np.multiply(_PERCENTILES, len(columns)) // 100]
        heights = columns[places] @ np.array([by_name.pop(name, 0 * jacobian[0]) for name in term.columns])
        for percentile, height in zip(_PERCENTILES, heights, strict=True):
            by_name[f"{term.name} at its {percentile}th percentile"] = height + by_name.get("Intercept", 0)
    return list(by_name), np.array(list(by_name.values()))
