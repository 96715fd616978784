"""Validation rows chosen by hash, for a fit without `validationIndicatorCol`.

The rows stay in their shards. Each carries its validation weight in every fold, so the same shards
serve all folds and the refit on all rows.
"""

import math
from dataclasses import dataclass

import numpy as np

from sparkml_ext._core.features.dataset import Dataset, Examples
from sparkml_ext._core.features.moments import Moments
from sparkml_ext._core.features.repeats import RepeatRule
from sparkml_ext._core.hashing import combine_arrays, seed_key
from sparkml_ext._core.neural.recipe import NetworkSettings

_DEFAULT_FRACTION = 0.1
_MAX_DEFAULT_VALIDATION_ROWS = 50_000
# Fewer rows are a truth table, such as XOR's, in which no row predicts another.
_MIN_ROWS = 20
# Folds are added until this many rows validate, or until an epoch of all folds has the maximum.
_MIN_VALIDATION_ROWS = 120
_MAX_FOLDS = 10
_MAX_ROWS_OF_ALL_FOLDS = 50_000
# Up to here a refit is cheap, and the validation rows are a noticeable loss of training data.
MAX_REFIT_ROWS = _MAX_ROWS_OF_ALL_FOLDS // 2
_MAX_EVENTS_PER_ROW = 2**30
_MAX_EXCESS_LOG_LOSS = 5.0


@dataclass(frozen=True)
class ValidationSplit:
    """`fold_count` disjoint validation sets, each with `fraction` of the observations."""

    rule: RepeatRule
    fraction: float
    fold_count: int
    seed: int
    class_weights: np.ndarray | None
    max_log_loss: float  # of one validation row

    def compute_shares(self, examples: Examples, random: np.random.Generator) -> np.ndarray:
        """Return the share of each row's weight that each fold holds out, (rows, fold_count)."""
        hashes, are_events = self.rule.identify_rows(examples.features, examples.labels)
        uniforms = (combine_arrays(seed_key(self.seed), hashes) >> np.uint64(11)) / 2.0**53
        shares = 1.0 * (uniforms[:, None] // self.fraction == np.arange(self.fold_count))
        if are_events.any():
            weights = np.ones(len(hashes)) if examples.weights is None else examples.weights
            if self.class_weights is not None:
                multipliers = self.class_weights[examples.labels]
                weights = weights / np.where(multipliers > 0, multipliers, 1)
            counts = self.rule.count_events(weights, are_events, _MAX_EVENTS_PER_ROW)[are_events]
            # The last probability stands for the remainder, which no fold holds out.
            drawn = random.multinomial(counts, [*[self.fraction] * self.fold_count, 0])
            shares[are_events] = drawn[:, :-1] / counts[:, None]
        return shares


def plan_validation_split(
    settings: NetworkSettings,
    dataset: Dataset,
    features: Moments,
    rule: RepeatRule,
    visits_per_row: float = 1.0,
) -> ValidationSplit | None:
    """Return None if no rows are held out by hash."""
    fraction = settings.validation_fraction
    if fraction is None and dataset.rows >= _MIN_ROWS and settings.epochs > 1:
        fraction = min(_DEFAULT_FRACTION, _MAX_DEFAULT_VALIDATION_ROWS / dataset.rows)
    if not fraction or dataset.problem.validated:
        return None
    # Kish's effective sample size: a few heavy rows make a validation loss as noisy as few rows do.
    effective_rows = 1 / max(1 - 1 / features.sample_correction, 1 / dataset.rows)
    fold_count = min(
        math.ceil(_MIN_VALIDATION_ROWS / (fraction * effective_rows * visits_per_row)),
        int(min(1 / fraction, _MAX_FOLDS)),
        max(1, int(_MAX_ROWS_OF_ALL_FOLDS / (dataset.rows * visits_per_row))),
    )
    max_log_loss = _compute_max_log_loss(dataset.class_totals)
    return ValidationSplit(
        rule, fraction, fold_count, settings.seed, dataset.class_weights, max_log_loss
    )


def _compute_max_log_loss(class_totals: np.ndarray | None) -> float:
    """Return a bound above the prior's log loss on the rows outside the largest class.

    The loss of a few unpredictable rows grows without limit as a network becomes confident, and
    would stop training while all other rows still gain.
    """
    if class_totals is None or np.count_nonzero(class_totals) < 2:
        return math.inf
    shares = np.sort(class_totals[class_totals > 0] / class_totals.sum())[:-1]
    return float(np.average(-np.log(shares), weights=shares)) + _MAX_EXCESS_LOG_LOSS
