"""Random forests: params, estimator and model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Generic, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, SparseVector

from sparkml_ext._core.features.dataset import Problem
from sparkml_ext._core.predictor import QUANTILES, VARIANCE
from sparkml_ext._core.runner import MB, Blocks
from sparkml_ext._core.tree.forest import LEAVES, Forest
from sparkml_ext._core.tree.recipe import MAX_FOREST_LEAVES, MAX_LEAVES, ForestSettings
from sparkml_ext._core.tree.sample import ValueSample
from sparkml_ext._display.describing import OOB
from sparkml_ext._display.tree_plot import plot_tree
from sparkml_ext._display.trees import TreeText
from sparkml_ext._ml import checks, from_mllib
from sparkml_ext._ml.checks import flag, number, whole
from sparkml_ext._ml.estimator import BaseEstimator, M, Trained
from sparkml_ext._ml.model import BaseModel
from sparkml_ext._ml.params import Setting, param
from sparkml_ext._ml.shared import ExplainedClassifierParams, ExplainedParams
from sparkml_ext._spark.columns import Columns
from sparkml_ext._spark.fields import Fields
from sparkml_ext._spark.scoring import DOUBLES, Output
from sparkml_ext._training.forest.fit import fit_forests
from sparkml_ext._training.reading import survey

_STRATEGIES = checks.one_of("auto", "all", "sqrt", "log2", "onethird")


def _subset_strategy(value: Any) -> str:
    """As in MLlib, '1' is one feature and '1.0' is all of them."""
    text = str(value)
    if text.isdigit():
        return str(whole(1).convert(int(text)))
    return str(
        _STRATEGIES.convert(text)
        if text[:1].isalpha()
        else number(0, 1, above=0).convert(float(text))
    )


def _subset_param(default: str) -> Any:
    return param(
        default,
        "How many features each node draws. 'auto' is 'sqrt' in a classifier, 'onethird' in a "
        "regressor, and 'all' for a single tree.",
        checks.Check(
            f"{_STRATEGIES.expected}, a count such as '5', or a share such as '0.5'",
            _subset_strategy,
        ),
    )


class ForestParams(ExplainedParams):
    numTrees: Setting[int] = param(100, "Number of trees.", whole(1, 100_000))
    maxDepth: Setting[int | None] = param(
        None, "The greatest depth; None for no limit.", whole(0, 2**31 - 1)
    )
    maxBins: Setting[int] = param(
        255,
        "The most bins of a numeric feature. Categories have one a level regardless.",
        whole(2, 65_535),
    )
    minInstancesPerNode: Setting[int | None] = param(
        None, "The fewest rows in a leaf; None for no minimum.", whole(1, 2**60)
    )
    maxLeaves: Setting[int | None] = param(
        None,
        f"The most leaves in a tree, which go to the best gains; None for {MAX_LEAVES:,}.",
        whole(1, MAX_FOREST_LEAVES),
    )
    leafShrinkage: Setting[str | float] = param(
        "auto",
        "Each node's change from its parent is divided by 1 + leafShrinkage / the parent's weight. "
        "'auto' chooses it by out-of-bag loss, and with two classes shrinks splits far beyond "
        "chance less; 0 gives plain leaf means.",
        checks.either(checks.one_of("auto"), number(0)),
    )
    minWeightFractionPerNode: Setting[float] = param(
        0.0, "The smallest share of the total weight in a leaf.", number(0, below=0.5)
    )
    minInfoGain: Setting[float] = param(0.0, "The least fall in impurity worth a split.", number(0))
    subsamplingRate: Setting[float] = param(
        1.0, "The size of each tree's sample, as a share of the rows.", number(at_most=1, above=0)
    )
    bootstrap: Setting[bool] = param(
        True, "Whether a tree's sample is drawn with replacement.", flag
    )
    leafCol: Setting[str] = param(
        "",
        "An output column of each tree's leaf, numbered from the left.",
        checks.text,
        scoring=True,
    )
    computeOob: Setting[bool] = param(
        False,
        "Whether summary.oob reports on the training rows as scored by trees that never saw them.",
        flag,
    )
    maxLocalMemoryInMB: Setting[float | None] = param(
        None,
        "A node whose rows fit in this is finished inside one task. 0 means histogram rounds down "
        "to the leaves; None derives it from a Python worker's memory. It never changes the "
        "forest.",
        number(0),
    )
    maxMemoryInMB: Setting[float] = param(256, "The size of one round's histograms.", number(0))
    cacheNodeIds: Setting[bool] = param(
        False,
        "Whether rounds cache each row's node instead of walking it down from the root.",
        flag,
    )
    checkpointInterval: Setting[int] = param(
        10,
        "Every how many rounds the lineage of cached node ids is cut; -1 for never.",
        checks.either(whole(1), whole(-1, -1), expected="-1, or a whole number of at least 1"),
    )

    def _spread_outputs(self) -> list[Output]:
        return []


class ForestClassifierParams(ForestParams, ExplainedClassifierParams):
    impurity: Setting[str] = param(
        "gini", "How a split is scored.", checks.one_of("gini", "entropy")
    )
    featureSubsetStrategy: Setting[str] = _subset_param("auto")
    pruneTree: Setting[bool] = param(
        False,
        "Whether to merge leaves that favour the same class, which coarsens probabilities.",
        flag,
    )


class ForestRegressorParams(ForestParams):
    impurity: Setting[str] = param("variance", "How a split is scored.", checks.one_of("variance"))
    # With MLlib's third, too many splits miss the few features that matter.
    featureSubsetStrategy: Setting[str] = _subset_param("0.6")
    quantiles: Setting[Sequence[float] | None] = param(
        None,
        "The quantiles of the label to predict; 0.05 and 0.95 make a 90% interval. Set it before "
        "the fit. The fitted model takes any others.",
        checks.list_of(number(above=0, below=1)),
        scoring=True,
    )
    quantilesCol: Setting[str] = param(
        "quantiles", "The output column of those, an array; '' for none.", checks.text, scoring=True
    )
    varianceCol: Setting[str] = param(
        "",
        "An output column of the label's variance among like rows; finer if set before the fit.",
        checks.text,
        scoring=True,
    )

    def _spread_outputs(self) -> list[Output]:
        quantiles = self._get("quantilesCol")
        if quantiles and self.isSet("quantilesCol") and not self._get("quantiles"):
            raise ValueError("quantilesCol needs quantiles, such as quantiles=[0.05, 0.95].")
        return [
            Output(QUANTILES, quantiles if self._get("quantiles") else "", DOUBLES),
            Output(VARIANCE, self._get("varianceCol"), pa.float64()),
        ]


class ForestEstimator(ForestParams, BaseEstimator[M], Generic[M]):
    def _forest_settings(self) -> ForestSettings:
        get, local = self._get, self._get("maxLocalMemoryInMB")
        return ForestSettings(
            trees=get("numTrees"),
            max_depth=get("maxDepth"),
            max_leaves=get("maxLeaves"),
            shrinkage=None if get("leafShrinkage") == "auto" else get("leafShrinkage"),
            max_bins=get("maxBins"),
            min_rows=get("minInstancesPerNode"),
            min_weight_fraction=get("minWeightFractionPerNode"),
            min_gain=get("minInfoGain"),
            entropy=get("impurity") == "entropy",
            feature_subset=get("featureSubsetStrategy"),
            rate=get("subsamplingRate"),
            bootstrap=get("bootstrap"),
            prune=bool(self._get_if_any("pruneTree")),
            seed=get("seed"),
            out_of_bag=get("computeOob"),
            spread=any(output.name for output in self._spread_outputs()),
            histogram_bytes=get("maxMemoryInMB") * MB,
            local_bytes=None if local is None else local * MB,
            cache_node_ids=get("cacheNodeIds"),
            checkpoint_interval=get("checkpointInterval"),
        )

    def _problem(self, available: Columns) -> tuple[Problem, Fields]:
        settings = self._forest_settings()
        for name in ("computeOob", "quantiles"):
            if self._get_if_any(name) and not settings.leaves_rows_out:
                raise ValueError(
                    f"{name} needs rows that trees leave out. Set bootstrap=True, or a "
                    "subsamplingRate below 1."
                )
        return super()._problem(available)

    def _train(
        self, batches: Blocks[pa.RecordBatch], problem: Problem, grid: Sequence[Self]
    ) -> Trained:
        plans = [own._forest_settings() for own in grid]
        max_bins = max(own.max_bins for own in plans)
        data = survey(batches, problem, partial(ValueSample, max_bins, problem.classification))
        return data.dataset, fit_forests(data, plans)


class _TreeCount(int):
    """`getNumTrees` is a property of MLlib's models, and a method everywhere else."""

    def __call__(self) -> int:
        return int(self)


class ForestModel(ForestParams, BaseModel):
    _predictor_class: ClassVar[type[Forest]] = Forest

    @classmethod
    def fromMLlib(cls, model: Any) -> Self:
        """From MLlib's forest of the same name, to score, explain or export it."""
        ours: Self = from_mllib.taken_over(cls, model, from_mllib.forest_from)
        return ours._set(numTrees=len(ours._predictor), impurity=model.getImpurity())

    @property
    def getNumTrees(self) -> _TreeCount:
        return _TreeCount(len(self._predictor))

    @property
    def featureImportances(self) -> SparseVector:
        """Each feature's share of the fall in impurity, in the order of `featureNames`."""
        shares = self._predictor.feature_importances()
        used = np.flatnonzero(shares)
        return SparseVector(len(shares), used, shares[used])

    @property
    def trees(self) -> list[Self]:
        """Each tree as a model of its own."""
        trees = [self.copy()._set(numTrees=1) for _ in range(len(self._predictor))]
        for index, tree in enumerate(trees):
            tree._predictor, tree._summary = self._predictor.only(index), None
            tree._facts = {name: fact for name, fact in self._facts.items() if name != OOB}
            if self.hasParam("quantiles"):  # they were measured for the whole forest
                tree._set(quantilesCol="")
        return trees

    @property
    def treeWeights(self) -> list[float]:
        return [1.0] * len(self._predictor)

    @property
    def totalNumNodes(self) -> int:
        return len(self._predictor.joined.nodes)

    numNodes = totalNumNodes

    @property
    def depth(self) -> int:
        """Of the deepest tree."""
        return int(max(self._predictor.depths))

    @property
    def toDebugString(self) -> str:
        text, lines = TreeText(self._predictor), [repr(self)]
        for index, tree in enumerate(self._predictor.trees):
            lines += [f"  Tree {index} (weight 1.0):", *text.lines(tree, 4)]
        return "\n".join(lines) + "\n"

    def plotTree(self, index: int = 0, maxDepth: int = 3) -> Any:
        """The top levels of one tree, as a matplotlib figure. Needs the extra [plot]."""
        index = whole(0, len(self._predictor) - 1).apply("index", index)
        return plot_tree(self._predictor, index, whole(0, 6).apply("maxDepth", maxDepth))

    def predictLeaf(self, value: Any) -> DenseVector:
        return DenseVector(self._predict_row(value, LEAVES))

    def _explanations(self) -> list[Output]:
        width = {"ml_attr": {"num_attrs": len(self._predictor)}}
        leaves = Output(LEAVES, self._get("leafCol"), DOUBLES, True, width)
        return [leaves, *self._spread_outputs(), *super()._explanations()]

    def _sizes(self) -> dict[str, Any]:
        return {"numTrees": len(self._predictor)} | super()._sizes()
