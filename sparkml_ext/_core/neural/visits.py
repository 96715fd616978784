"""How row weights turn into the visits of an epoch."""

import math
from typing import NamedTuple

from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.features.repeats import RepeatRule

# Aggregated rows are expanded to at most 64 steps of the largest automatic batch.
_MAX_EXPANDED_VISITS = 64 * 256
# Otherwise only a row that outweighs this many others is split, to bound the size of a step.
_MAX_RELATIVE_WEIGHT = 64.0


class VisitPlan(NamedTuple):
    unit_weight: float  # the mean weight of a visit, by which all weights are divided
    max_weight: float = _MAX_RELATIVE_WEIGHT  # of a visit, after that division
    visits_per_row: float = 1.0


def plan_visits(features: Moments, rule: RepeatRule | None = None) -> VisitPlan:
    """With a `rule`, a few rows whose weights count events get the steps of the expanded rows."""
    if rule and rule.min_log_share == -math.inf:
        visit_count = min(features.weight / rule.event_weight, _MAX_EXPANDED_VISITS)
        if visit_count >= 2 * features.rows:
            return VisitPlan(features.weight / visit_count, 1.0, visit_count / features.rows)
    return VisitPlan(features.weight / features.rows)
