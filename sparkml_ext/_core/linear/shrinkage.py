"""The L2 penalty on the indicators of categories when regParam is unset.

The levels of a column are random effects, and the penalty is the noise variance divided by their
variance. That is estimated by the method of moments (DerSimonian and Laird), from each level's
score: the derivative that the loss would have if the level's coefficient were 0.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sparkml_ext._core.features.dataset import Dataset, Examples
from sparkml_ext._core.features.matrix import dense, side_by_side
from sparkml_ext._core.features.repeats import RepeatRule
from sparkml_ext._core.features.row_sample import RowSample
from sparkml_ext._core.features.schema import FeatureSchema
from sparkml_ext._core.linear.recipe import Recipe
from sparkml_ext._core.optim.losses import HINGE, LOGISTIC, QUANTILE

# Later updates move less and less far, so that an estimate that oscillates settles.
_UNDAMPED_UPDATE_COUNT = 4
MAX_UPDATE_COUNT = 20
_SAMPLE_SIZE = 4096


class RowAverages(NamedTuple):
    """Weighted means over the rows. The arrays have a value for each output."""

    curvatures: np.ndarray
    squared_derivatives: np.ndarray
    typical_loss: float


class ObservationSample:
    """A mergeable sample of the distinct pairs of features and label, with their total weights."""

    def __init__(self, classification: bool) -> None:
        self._cells = RowSample(classification, _SAMPLE_SIZE)
        # A regression's cell merges its labels, so a second sample has the label as a last feature.
        self._pairs = None if classification else RowSample(True, _SAMPLE_SIZE)

    def update(self, examples: Examples) -> None:
        features, labels, weights = examples
        self._cells.update(features, labels.astype(np.float64), weights)
        if self._pairs:
            self._pairs.update(side_by_side([features, labels[:, None]]), None, weights)

    def merge(self, other: "ObservationSample") -> "ObservationSample":
        self._cells.merge(other._cells)
        if self._pairs and other._pairs:
            self._pairs.merge(other._pairs)
        return self

    def classify_weights(self, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of each sampled pair, and whether it counts separate events."""
        # Categories are already codes here, so the rule gets no levels to translate.
        rule = RepeatRule.from_sample(self._cells, replace(dataset, schema=FeatureSchema(())))
        rows = (self._pairs or self._cells).get_rows()
        features, labels = rows.features, rows.min_labels
        if self._pairs:
            features, labels = features[:, :-1], dense(features[:, -1:]).ravel()
        return rows.weights, rule.identify_rows(features, labels).are_events


class Shrinkage:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, moments, dataset = recipe, recipe.moments, recipe.dataset
        self._class_weight, sample_weight = 1.0, moments.weight
        if dataset.class_weights is not None and dataset.class_totals is not None:
            # A class weight multiplies a row's derivative, and adds no observation.
            totals, class_weights = dataset.class_totals, dataset.class_weights
            self._class_weight = float(np.average(class_weights, weights=totals))
            sample_weight = float((totals / np.maximum(class_weights, 1e-300)).sum())
        # A weight counts as that many events, but weights that average under 1 are only relative.
        self._sample_weight = sample_weight
        self._event_weight = min(1.0, sample_weight / moments.rows)
        slices = recipe.one_hot.category_slices.values() if recipe.settings.reg is None else ()
        occurring = (own.start + np.flatnonzero(recipe.scaling.means[own]) for own in slices)
        self.column_groups = [columns for columns in occurring if len(columns) > 1]
        self._degrees_of_freedom, self.update_count = 0.0, 0
        self.set_observation_weight(self._event_weight)

    def set_observation_weight(self, weight: float) -> None:
        self.observation_weight = weight
        self._row_count = self._recipe.moments.weight / weight  # of independent observations
        # For each group, the penalties on its unscaled coefficients.
        self._strengths = [np.full(len(c), 0.25 / self._row_count) for c in self.column_groups]

    def discount_copies(self, sample: ObservationSample) -> None:
        """Count the copies of an observation once. Call this before the first `update`.

        The variance of a level's score is proportional to sum(w²) / sum(w) over its observations
        (Kish's design effect). This estimates its mean for the column with the most levels.
        """
        totals, are_events = sample.classify_weights(self._recipe.dataset)
        weights = np.where(are_events, self._event_weight, totals)
        mean_weight = totals.sum() / (totals / weights).sum()
        level_weight = self._sample_weight / max(map(len, self.column_groups))
        # One heavy observation dominates its own level, but no other.
        level_shares = totals / (weights + max(level_weight - mean_weight, 0.0))
        self.set_observation_weight(float(np.average(weights, weights=level_shares)))

    def get_l2(self) -> np.ndarray:
        """Return the penalty of each scaled weight."""
        scales = self._recipe.scaling.scales
        by_column = np.zeros(len(scales))
        for columns, strengths in zip(self.column_groups, self._strengths, strict=True):
            by_column[columns] = strengths / scales[columns] ** 2
        return self._recipe.for_each_weight(by_column, 0)

    def update(self, weights: np.ndarray, gradient: np.ndarray, averages: RowAverages) -> None:
        """Estimate the penalties again. `gradient` is that of the mean loss, without penalties."""
        recipe, scaling = self._recipe, self._recipe.scaling
        self.update_count += 1
        rate = min(1.0, _UNDAMPED_UPDATE_COUNT / self.update_count)
        weights, gradient = weights.reshape(recipe.shape), gradient.reshape(recipe.shape)
        row_curvatures, dispersion = self._estimate_noise(averages)
        if not (row_curvatures > 0).all() or not dispersion > 0:  # the rows are fitted exactly
            return
        self._degrees_of_freedom = 0.0
        for index, columns in enumerate(self.column_groups):
            scales, shifts = scaling.scales[columns, None], scaling.shifts[columns, None]
            curvatures = scaling.means[columns, None] * row_curvatures
            derivatives = gradient[columns] * scales + shifts * gradient[-1]
            scores = curvatures * weights[columns] / scales - derivatives
            scores -= curvatures * scores.sum(axis=0) / curvatures.sum(axis=0)
            strengths = self._estimate_strengths(scores, curvatures, dispersion)
            strengths = self._strengths[index] = strengths**rate * self._strengths[index] ** (
                1 - rate
            )
            self._degrees_of_freedom += float(
                (curvatures / (curvatures + strengths[:, None])).sum()
            )

    def _estimate_noise(self, averages: RowAverages) -> tuple[np.ndarray, float]:
        """Return a row's curvatures, and the ratio of its derivative's variance to them."""
        kind, variances = self._recipe.kind, averages.squared_derivatives
        # The curvature of a rounded corner depends on its width, and says nothing about the noise.
        if kind in (LOGISTIC, HINGE):
            return averages.curvatures if kind == LOGISTIC else variances, self._class_weight
        correction = self._row_count / max(self._row_count - self._degrees_of_freedom, 1.0)
        if kind == QUANTILE:
            dispersion = max(averages.typical_loss, 1e-100) * correction
            return variances / dispersion, dispersion
        return averages.curvatures, float(variances[0] / averages.curvatures[0]) * correction

    def _estimate_strengths(
        self, scores: np.ndarray, curvatures: np.ndarray, dispersion: float
    ) -> np.ndarray:
        """Return a penalty for each level. `scores` and `curvatures` are (levels, outputs)."""
        level_count, noise = len(scores), dispersion / self._row_count
        row_curvature = float(curvatures.sum(axis=0).mean())

        # A level whose score exceeds Bernstein's bound for all levels has a variance of its own.
        max_score = noise
        if self._recipe.dataset.classes is None:
            max_score = 3 * math.sqrt(noise * row_curvature / self._row_count)
        bounds = noise * curvatures + max_score * np.abs(scores) / 3
        excesses = scores**2 - 2 * (math.log(scores.size) + 2) * bounds
        own_variances = (excesses / curvatures / curvatures).max(axis=1)

        # Up to 1% of the levels may be such exceptions without making the others count as signal.
        regular_count = level_count - min(level_count // 100, int((own_variances > 0).sum()))
        regular = np.argsort(own_variances)[:regular_count]
        shared_variance = self._estimate_variance(scores[regular], curvatures[regular], noise)

        # Few levels cannot overfit much, and give too little evidence to be removed altogether.
        max_strength = (level_count - 1) ** 2 * row_curvature / self._row_count
        variances = np.maximum(own_variances, max(shared_variance, noise / max_strength))
        return np.asarray(noise / variances)

    def _estimate_variance(self, scores: np.ndarray, curvatures: np.ndarray, noise: float) -> float:
        """Only the part of the chi-squared statistic beyond two standard errors is signal."""
        totals = curvatures.sum(axis=0)
        statistic = (scores**2 / curvatures).sum() - (scores.sum(axis=0) ** 2 / totals).sum()
        expected = (len(scores) - 1) * scores.shape[1]
        statistic_variance = 2.0 * expected
        if self._recipe.dataset.classes is not None:  # the scores of a rare class have heavy tails
            statistic_variance += (np.maximum(1 - 6 * totals, 0) * noise / curvatures).sum()
        threshold = noise * (expected + 2 * math.sqrt(statistic_variance))
        information = (totals - (curvatures**2).sum(axis=0) / totals).sum()
        return float((statistic - threshold) / information) if information > 0 else 0.0
