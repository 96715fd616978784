"""Seeded linear problems that are hard to solve, and their optima by other solvers."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special
from sklearn import linear_model

LOSSES = ("logistic", "softmax", "hinge", "squaredError", "huber", "quantile", "poisson")
HAZARDS = ("none", "outlier", "outlier_row", "label", "timestamps", "cubic", "rare", "weights")
QUANTILE, EPSILON = 0.7, 1.35


class Problem(NamedTuple):
    loss: str
    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    # `features @ basis` is well conditioned, up to outliers and an offset.
    basis: np.ndarray


def generate_problem(loss, hazard, seed, row_count=400):
    random = np.random.default_rng([seed, LOSSES.index(loss), HAZARDS.index(hazard)])
    features, basis, weights = random.normal(size=(row_count, 5)), np.eye(5), np.ones(row_count)
    if hazard == "cubic":
        years = random.uniform(1990, 2020, row_count)
        features[:, 0] = ((years - 2005) / 11) ** 3
    if hazard == "rare":
        features[:, 0] = 0
    signal = features[:, :3] @ [1.0, 0.5, -0.5]
    if loss in ("logistic", "hinge"):
        labels = 1.0 * (random.random(row_count) < special.expit(2 * signal))
    elif loss == "softmax":
        labels = 1.0 * np.digitize(2 * signal + random.logistic(size=row_count), [-1, 1])
    elif loss == "poisson":
        labels = 1.0 * random.poisson(np.exp(signal / 2))
    else:
        labels = 10 + 3 * signal + random.normal(size=row_count)

    outlier = 10.0 ** random.uniform(3, 9) * random.choice([-1, 1])
    if hazard == "outlier":
        features[0, 0] = outlier
    elif hazard == "outlier_row":
        features[0] = outlier
    elif hazard == "label" and loss in ("squaredError", "huber", "quantile", "poisson"):
        labels[0] = abs(outlier) if loss == "poisson" else outlier
    elif hazard == "timestamps":
        starts = 1.7e9 + 1e7 * features[:, 4]
        features[:, 0], features[:, 4] = starts + 6 + 2 * features[:, 0], starts
        basis[4, 0], basis[4, 4] = -1, 1e-7
    elif hazard == "cubic":
        features[:, [0, 3, 4]] = years[:, None] ** [1, 2, 3]
        for column, power in zip([0, 3, 4], [1, 2, 3], strict=True):
            polynomial = np.polynomial.Polynomial([-200.5, 0.1]) ** power
            basis[[0, 3, 4], column] = np.pad(polynomial.coef[1:], (0, 3 - power))
    elif hazard == "rare":
        features[:6, 0] = 1
        labels[:6] = np.array([0, 1, 2, 1, 1, 1]).clip(0, labels.max())
    elif hazard == "weights":
        weights = random.lognormal(0, 2, row_count)
    return Problem(loss, features, labels, weights, basis)


def compute_row_losses(problem, margins):
    """`margins` is (row_count, output_count). Huber's scale is the best for these margins."""
    labels, margin = problem.labels, margins[:, 0]
    errors = labels - margin
    if problem.loss == "logistic":
        return np.logaddexp(0, (1 - 2 * labels) * margin)
    if problem.loss == "softmax":
        return -special.log_softmax(margins, axis=1)[np.arange(len(labels)), labels.astype(int)]
    if problem.loss == "hinge":
        return np.maximum(1 - (2 * labels - 1) * margin, 0)
    if problem.loss == "quantile":
        return np.maximum(QUANTILE * errors, (QUANTILE - 1) * errors)
    if problem.loss == "poisson":
        return np.exp(margin) - labels * (1 + margin) + special.xlogy(labels, labels)
    if problem.loss == "squaredError":
        return errors**2 / 2
    scale = optimize.brentq(
        lambda s: (
            1 - np.average(np.minimum((errors / s) ** 2, EPSILON**2), weights=problem.weights)
        ),
        1e-9,
        1e12,
    )
    return scale / 2 + special.huber(EPSILON * scale, errors) / scale


def compute_peer_margins(problem):
    """Return the unpenalised optimum's margins, by scikit-learn or linear programming."""
    design = (problem.features - np.median(problem.features, axis=0)) @ problem.basis
    labels, weights = problem.labels, problem.weights
    if problem.loss == "hinge":
        signed = (2 * labels - 1)[:, None] * np.c_[design, np.ones(len(labels))]
        solution = optimize.linprog(
            np.r_[np.zeros(6), weights],
            -sparse.hstack([signed, sparse.eye(len(labels))]),
            -np.ones(len(labels)),
            bounds=[(None, None)] * 6 + [(0, None)] * len(labels),
        ).x
        return design @ solution[:5, None] + solution[5]
    peer = {
        "logistic": linear_model.LogisticRegression(C=1e12, tol=1e-10, max_iter=500),
        "softmax": linear_model.LogisticRegression(C=1e12, tol=1e-10, max_iter=500),
        "squaredError": linear_model.LinearRegression(),
        "huber": linear_model.HuberRegressor(alpha=0, tol=1e-10, max_iter=500),
        "quantile": linear_model.QuantileRegressor(quantile=QUANTILE, alpha=0, solver="highs"),
        "poisson": linear_model.PoissonRegressor(alpha=0, tol=1e-10, max_iter=500),
    }[problem.loss]
    # These solvers stall on an outlier too, so the better of the fits with and without it counts.
    candidates = []
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for start in (0, 1):
            try:
                peer.fit(design[start:], labels[start:], weights[start:])
            except ValueError:
                continue
            candidates.append(design @ np.atleast_2d(peer.coef_).T + peer.intercept_)
        return min(candidates, key=lambda margins: compute_row_losses(problem, margins) @ weights)


def compute_relative_gap(problem, model, peer_margins):
    """Return the model's excess loss, relative to the peer's loss without its worst row."""
    margins = problem.features @ model.coefficients + model.intercepts
    ours, theirs = (
        compute_row_losses(problem, m) * problem.weights for m in (margins, peer_margins)
    )
    is_robust = problem.loss in ("huber", "quantile")
    return (ours - theirs).sum() / np.sort(theirs)[: -1 if is_robust else None].sum()
