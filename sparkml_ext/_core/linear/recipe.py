"""A linear model's settings, and the scaled problem that follows from them and the data."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkml_ext._core.errors import DataError
from sparkml_ext._core.features.dataset import Dataset
from sparkml_ext._core.features.encoder import Encoder
from sparkml_ext._core.features.moments import Moments, Products
from sparkml_ext._core.features.onehot import OneHot
from sparkml_ext._core.features.scaling import Scaling
from sparkml_ext._core.linear.memory import Memory, Quadratic
from sparkml_ext._core.linear.model import Linear
from sparkml_ext._core.optim.losses import HUBER, KINDS, LOGISTIC, POISSON, SQUARED, Loss

MAX_COEFFICIENTS = 2**25
MAX_NEWTON_WEIGHTS = 1024
_MLLIB_NORMAL_SOLVER_WIDTH = 4096
_OUTLIER_MAGNITUDE = 8  # in standard deviations


@dataclass(frozen=True)
class LinearSettings:
    loss: str = "logistic"
    epsilon: float = 1.35
    quantile: float = 0.5
    max_iter: int = 100
    tol: float = 1e-4
    step_size: float = 0.1
    batch_size: int = 64
    reg: float | None = None  # None shrinks only the indicators of categories
    l1_share: float = 0.0
    intercept: bool = True
    standardization: bool = True
    patience: int = 3
    depth: int | None = None
    seed: int = 0


def get_objective_units(kind: int, shift: float, scale: float) -> tuple[float, float, float]:
    """Return the margin's shift and scale and the loss's unit, for these units of the label."""
    if kind == POISSON:
        return math.log(scale), 1.0, scale
    return shift, scale, scale ** (2 if kind == SQUARED else 1)


class Recipe:
    """The objective in the user's units is `unit` times the one here."""

    def __init__(
        self, settings: LinearSettings, dataset: Dataset, features: Moments, labels: Moments
    ) -> None:
        self.settings, self.dataset, self.moments = settings, dataset, features
        self.kind = KINDS[settings.loss]
        self.one_hot = OneHot(dataset.schema, features.selected_columns)
        self.shape = (self.one_hot.width + 1, dataset.classes.outputs if dataset.classes else 1)
        self.size = math.prod(self.shape)
        if self.size > MAX_COEFFICIENTS + self.shape[1]:
            raise DataError(
                f"{self.one_hot.width:,} features and {self.shape[1]:,} classes need more than "
                f"{MAX_COEFFICIENTS:,} coefficients, the limit. Hash the features into fewer."
            )
        self.scaling = scaling = Scaling.of(features, settings.intercept)
        mean, deviation = (
            (0.0, 1.0)
            if dataset.classes
            else map(np.ndarray.item, labels.compute_means_and_deviations())
        )
        self._label_deviation = deviation or abs(mean) or 1.0
        self.label_shift, self.label_scale = self._label_units(mean)
        self.margin_shift, self.margin_scale, self.unit = get_objective_units(
            self.kind, self.label_shift, self.label_scale
        )

        deviations = features.summarize_features()[1]
        varies = (deviations > 0) | (scaling.means != scaling.shifts)
        self.free = self.for_each_weight(varies, settings.intercept).astype(bool)
        self.l1, self.l2 = self._penalties(deviations)
        # The size of a column's values where it is not zero.
        self.reach = 1 / np.sqrt(np.maximum(features.densities, 1 / features.rows))

    def _label_units(self, mean: float) -> tuple[float, float]:
        if self.kind == POISSON:
            return 0.0, (self.settings.intercept and mean) or 1.0
        return mean * self.settings.intercept, self._label_deviation

    def for_each_weight(self, by_column: np.ndarray, intercept: float) -> np.ndarray:
        return np.repeat(np.append(by_column, intercept), self.shape[1])

    def _penalties(self, deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """MLlib's, down to its choice of variance and its scaling of least squares' L2."""
        settings = self.settings
        biased = self.kind == SQUARED and self.one_hot.nominal_width <= _MLLIB_NORMAL_SOLVER_WIDTH
        correction = 1.0 if biased else self.moments.sample_correction
        factors = deviations * math.sqrt(correction) if settings.standardization else 1.0
        sizes = self.for_each_weight(factors / self.scaling.scales, 0)
        # `unit` is cancelled by hand, because the square of a tiny label scale underflows.
        if self.kind == SQUARED:
            l1_factor = 1 / self.label_scale
            l2_factor = 1 / (self._label_deviation * math.sqrt(correction))
        else:
            l1_factor = self.margin_scale / self.label_scale
            l2_factor = self.margin_scale * l1_factor
        reg = settings.reg or 0.0
        l2_roots = math.sqrt(reg * (1 - settings.l1_share) * l2_factor) * sizes
        return reg * settings.l1_share * l1_factor * sizes, np.minimum(l2_roots, 1e100) ** 2

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.dataset, self.one_hot, self.scaling, self.label_shift, self.label_scale)

    @property
    def centres(self) -> np.ndarray:
        """The means of the scaled columns, as far as an intercept can take them up."""
        scaling = self.scaling
        return (scaling.means - scaling.shifts) / scaling.scales * self.settings.intercept

    @property
    def label_spread(self) -> float:
        """The deviation of the margins' target, in scaled units."""
        return 1.0 if self.kind == POISSON else self._label_deviation / self.label_scale

    def first_loss(self) -> Loss:
        """A corner starts wide enough to hold many rows for each column."""
        if self.kind == HUBER:
            return Loss(HUBER, self.label_spread, self.settings.epsilon)
        width = float(np.clip(2000 * self.shape[0] / self.dataset.rows, 0.1, 1.0))
        return Loss(self.kind, width * self.label_spread, self.settings.quantile)

    def prior_weights(self) -> np.ndarray:
        """The weights that ignore the features."""
        weights, totals = np.zeros(self.shape), self.dataset.class_totals
        if (
            self.kind == LOGISTIC
            and self.settings.intercept
            and totals is not None
            and len(totals) > 1
        ):
            logs = np.log(totals)
            weights[-1] = logs[1] - logs[0] if len(logs) == 2 else logs - logs.mean()
        return weights.ravel()

    @cached_property
    def magnitudes(self) -> np.ndarray:
        """The largest absolute value of each scaled column."""
        return self.moments.compute_max_distances(self.scaling.shifts) / self.scaling.scales

    @cached_property
    def resolutions(self) -> np.ndarray:
        """A bound on the rounding error of each scaled column in float64, then of the intercept."""
        offsets = np.abs(self.scaling.means) / self.scaling.scales
        return np.append(4 * np.finfo(np.float64).eps * offsets, 0)

    def estimate_margin_change(self, direction: np.ndarray) -> float:
        """Return about the most that a step moves any row's margin.

        One row can hold an outlier in many columns, so the changes through those add up.
        """
        magnitudes = self.for_each_weight(self.magnitudes, 1)
        changes = (np.abs(direction) * magnitudes).reshape(self.shape)
        through_outliers = changes[:-1][self.magnitudes > _OUTLIER_MAGNITUDE].sum(axis=0)
        return float(max(changes.max(), through_outliers.max() / 5))

    def scaled_products(self, products: Products) -> np.ndarray:
        """The mean products of the scaled columns, any label, and the constant 1."""
        labels = len(products.origin) - len(self.scaling.scales)
        scales = np.array([*self.scaling.scales, *[self.label_scale] * labels, 1])
        sums = products.about(np.append(self.scaling.shifts, [self.label_shift] * labels))
        return sums / np.outer(scales, scales) / self.moments.weight

    def model_of(self, weights: np.ndarray) -> Linear:
        scaling, weights = self.scaling, weights.reshape(self.shape)
        coefficients = weights[:-1] * (self.margin_scale / scaling.scales)[:, None]
        intercepts = (
            weights[-1] * self.margin_scale + self.margin_shift - scaling.shifts @ coefficients
        )
        if self.kind == LOGISTIC and self.shape[1] > 1:  # adding to all classes changes nothing
            intercepts -= intercepts.mean()
            coefficients -= 0 if self.settings.reg else coefficients.mean(axis=1, keepdims=True)
        coefficients = self.one_hot.fill_unseen(coefficients, scaling.means)
        found, arrays = self.dataset, (coefficients, intercepts, scaling.means)
        return Linear(
            found.schema, found.classes, self.settings.loss, *arrays, self.one_hot.selected_columns
        )

    def weights_of(self, model: Linear) -> np.ndarray:
        """The reverse of `model_of`. Levels that the model lacks start as its "missing"."""
        if self.dataset.classes:
            self.dataset.classes.check_same(model.classes)
        coefficients = self.one_hot.carried_over(model.one_hot, model.coefficients)
        return self.scale_weights(coefficients, model.intercepts)

    def scale_weights(self, coefficients: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
        intercepts = intercepts + self.scaling.shifts @ coefficients - self.margin_shift
        weights = np.vstack([coefficients * self.scaling.scales[:, None], intercepts])
        return weights.ravel() / self.margin_scale * self.free

    def build_memory(self, quadratic: Quadratic | None, loss_width: float) -> Memory:
        scaling, units = self.scaling, (self.label_shift, self.label_scale)
        return Memory(quadratic, scaling.shifts, scaling.scales, units, loss_width)
