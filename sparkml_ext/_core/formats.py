"""Every key that reaches storage, and the class or attribute that it stands for.

The dictionary keys are the format: never change one. To rename or move a class or an attribute,
edit the value beside its key. To add a field, add a key here and give the field a default, which
files without that key get. Param names and the classes of estimators, models and evaluators are
public, and are stored under their public names. docs/saved-format.md describes the files.
"""

from typing import NamedTuple

FORMAT_VERSION = 2
ANY = None


class Field(NamedTuple):
    attribute: str
    dtypes: str = ""  # of an array: the numpy type codes that it may have, separated by spaces
    shape: tuple[int | None, ...] | None = None  # of an array with a fixed number of dimensions


class RecordFormat(NamedTuple):
    class_path: str  # "module:class", relative to the package
    fields: dict[str, Field]


RECORD_FORMATS = {
    # Features and classes: in models, in stream records and in column metadata.
    "FeatureSchema": RecordFormat(
        "_core.features.schema:FeatureSchema",
        {
            "columns": Field("columns"),
        },
    ),
    "FeatureColumn": RecordFormat(
        "_core.features.columns:FeatureColumn",
        {
            "name": Field("name"),
            "kind": Field("kind"),
            "width": Field("width"),
            "levels": Field("levels"),
            "slot_names": Field("slot_names"),
            "nominal_slots": Field("nominal_slots"),
            "declared_categorical": Field("declared_categorical"),
            "wall_clock": Field("wall_clock"),
            "data_type": Field("data_type"),
            "time_zone": Field("time_zone"),
            "indexer_labels": Field("indexer_labels"),
        },
    ),
    "Classes": RecordFormat(
        "_core.features.labels:Classes",
        {
            "values": Field("values"),
            "seen": Field("seen"),
            "positive": Field("positive"),
            "indexer_labels": Field("indexer_labels"),
        },
    ),
    # Linear models and networks: in models and in stream records.
    "Linear": RecordFormat(
        "_core.linear.model:Linear",
        {
            "schema": Field("schema"),
            "classes": Field("classes"),
            "loss": Field("loss"),
            "coefficients": Field("coefficients", "f8", (ANY, ANY)),
            "intercepts": Field("intercepts", "f8", (ANY,)),
            "means": Field("means", "f8", (ANY,)),
            "selected_columns": Field("selected_columns", "i8", (ANY,)),
            "history": Field("history"),
        },
    ),
    "FitHistory": RecordFormat(
        "_core.linear.memory:FitHistory",
        {
            "memory": Field("memory"),
            "features": Field("features"),
            "labels": Field("labels"),
            "class_totals": Field("class_totals", "f8 i8", (ANY,)),
        },
    ),
    "Network": RecordFormat(
        "_core.neural.model:Network",
        {
            "schema": Field("schema"),
            "classes": Field("classes"),
            "scaling": Field("scaling"),
            "shape": Field("shape"),
            "weights": Field("weights", "f4", (ANY,)),
            "label_shifts": Field("label_shifts", "f8", (ANY,)),
            "label_scales": Field("label_scales", "f8", (ANY,)),
            "array_label": Field("array_label"),
            "selected_columns": Field("selected_columns", "i8", (ANY,)),
        },
    ),
    "Scaling": RecordFormat(
        "_core.features.scaling:Scaling",
        {
            "means": Field("means", "f8", (ANY,)),
            "shifts": Field("shifts", "f8", (ANY,)),
            "scales": Field("scales", "f8", (ANY,)),
            "dense": Field("dense"),
        },
    ),
    "Shape": RecordFormat(
        "_core.neural.layers:Shape",
        {
            "sizes": Field("sizes"),
            "activations": Field("activations"),
        },
    ),
    # Forests, with FOREST_ARRAYS.
    "Tree": RecordFormat(
        "_core.tree.nodes:Tree",
        {
            "nodes": Field("nodes", "i4", (ANY, 3)),
            "weights": Field("weights", "f4", (ANY,)),
            "gains": Field("gains", "f4", (ANY,)),
            "sets": Field("sets", "u4", (ANY,)),
            "values": Field("values", "f8", (ANY,)),
            "classes": Field("classes", "u2", (ANY,)),
        },
    ),
    "Binning": RecordFormat(
        "_core.tree.binning:Binning",
        {
            "width": Field("width"),
            "features": Field("features", "i4 i8", (ANY,)),
            "bin_counts": Field("bin_counts", "i4 i8", (ANY,)),
            "categorical": Field("categorical", "b1", (ANY,)),
            "thresholds": Field("thresholds", "f8", (ANY,)),
        },
    ),
    "Spread": RecordFormat(
        "_core.tree.spread:Spread",
        {
            "leaf_variances": Field("leaf_variances", "f8", (ANY,)),
            "leaf_means": Field("leaf_means", "f8", (ANY,)),
        },
    ),
    "Neighborhoods": RecordFormat(
        "_core.tree.neighborhoods:Neighborhoods",
        {
            "neighbor_errors": Field("errors", "f8", (ANY,)),
            "neighbor_is_point_mass": Field("is_point_mass", "b1", (ANY,)),
            "neighbor_weights": Field("weights", "f8", (ANY,)),
            "neighbor_members": Field("members", "u2", (ANY,)),
            "neighbor_bounds": Field("bounds", "u4", (ANY, 2)),
            "label_range": Field("label_range", "f8", (2,)),
        },
    ),
    "PooledErrors": RecordFormat(
        "_core.tree.spread:PooledErrors",
        {
            "error_quantiles": Field("error_quantiles", "f8", (ANY,)),
            "label_range": Field("label_range", "f8", (2,)),
            "least_variance": Field("least_variance", "f8", (1,)),
        },
    ),
    # Stream records.
    "Record": RecordFormat(
        "_training.stream.store:Record",
        {
            "number": Field("number"),
            "contract": Field("contract"),
            "source": Field("source"),
            "batch": Field("batch"),
            "progress": Field("progress"),
        },
    ),
    "Progress": RecordFormat(
        "_training.stream.learn:Progress",
        {
            "knowledge": Field("knowledge"),
            "rows": Field("rows"),
            "skipped_rows": Field("skipped_rows"),
            "total": Field("total"),
            "filling": Field("filling"),
            "filled": Field("filled"),
            "batches_in_window": Field("batches_in_window"),
        },
    ),
    "Knowledge": RecordFormat(
        "_training.stream.knowledge:Knowledge",
        {
            "predictor": Field("predictor"),
            "memory": Field("memory", "f8", (ANY,)),
            "features": Field("features"),
            "labels": Field("labels"),
            "class_totals": Field("class_totals", "f8 i8", (ANY,)),  # counts, in a first record
            "batches": Field("batches"),
            "level_counts": Field("level_counts"),
            "sample": Field("sample"),
            "initial": Field("initial"),
            "outlier_count": Field("outlier_count"),
        },
    ),
    "RetainedSample": RecordFormat(
        "_training.stream.knowledge:RetainedSample",
        {
            "rows": Field("rows", "u1", (ANY,)),
            "features": Field("features"),
            "labels": Field("labels"),
        },
    ),
    "InitialModel": RecordFormat(
        "_training.stream.knowledge:InitialModel",
        {
            "predictor": Field("predictor"),
            "row_count": Field("row_count"),
        },
    ),
    "Moments": RecordFormat(
        "_core.features.moments:Moments",
        {
            "rows": Field("rows"),
            "weight": Field("weight"),
            "weight_squares": Field("weight_squares"),
            "table": Field("table", "f8", (ANY, ANY)),  # 8 columns; 6 in version 1
            "weight_unit": Field("weight_unit"),
            "selected_columns": Field("selected_columns", "i8", (ANY,)),
            "nominal_width": Field("nominal_width"),
        },
    ),
    "Memory": RecordFormat(
        "_core.linear.memory:Memory",
        {
            "past": Field("past"),
            "shifts": Field("shifts", "f8", (ANY,)),
            "scales": Field("scales", "f8", (ANY,)),
            "label_units": Field("label_units"),
            "loss_width": Field("loss_width"),
            "missing_columns": Field("missing_columns", "i8", (ANY,)),
            "past_weight": Field("past_weight"),
            "residual": Field("residual"),
            "observation_weight": Field("observation_weight"),
        },
    ),
    "Quadratic": RecordFormat(
        "_core.linear.memory:Quadratic",
        {
            "anchor": Field("anchor", "f8", (ANY,)),
            "value": Field("value"),
            "gradient": Field("gradient", "f8", (ANY,)),
            "curvature": Field("curvature", "f8"),
        },
    ),
    "State": RecordFormat(
        "_core.neural.optimizer:State",
        {
            "values": Field("values", "f4", (ANY, ANY)),
            "steps": Field("steps"),
        },
    ),
    # Metrics: in report JSON and in stream records.
    "ClassificationTally": RecordFormat(
        "_core.metrics.classification:ClassificationTally",
        {
            "rows": Field("rows"),
            "confusion": Field("confusion"),
            "predicted": Field("predicted"),
            "scores": Field("scores"),
            "declared": Field("declared"),
            "positive": Field("positive"),
        },
    ),
    "Confusion": RecordFormat(
        "_core.metrics.confusion:Confusion",
        {
            "labels": Field("labels"),
            "pairs": Field("pairs", "i4 i8", (2, ANY)),
            "weights": Field("weights", "f8", (ANY,)),
        },
    ),
    "Scores": RecordFormat(
        "_core.metrics.classification:Scores",
        {
            "labels": Field("labels"),
            "curves": Field("curves"),
            "ranks": Field("ranks", "f8", (ANY,)),
            "calibration": Field("calibration", "f8", (ANY, 3, ANY)),
            "log_loss": Field("log_loss"),
            "squared_error": Field("squared_error"),
            "eps": Field("eps"),
        },
    ),
    "Sketch": RecordFormat(
        "_core.metrics.sketch:Sketch",
        {
            "keys": Field("keys", "u8", (ANY,)),
            "sums": Field("sums", "f8", (ANY, ANY)),
            "dropped_bits": Field("dropped_bits"),
        },
    ),
    "RegressionTally": RecordFormat(
        "_core.metrics.regression:RegressionTally",
        {
            "rows": Field("rows"),
            "weight": Field("weight"),
            "origins": Field("origins", "f8", (3, ANY)),
            "offsets": Field("offsets", "f8", (3, ANY)),
            "squares": Field("squares", "f8", (3, ANY)),
            "products": Field("products", "f8", (ANY,)),
            "absolute_error": Field("absolute_error", "f8", (ANY,)),
            "relative_error": Field("relative_error", "f8", (ANY,)),
            "largest_error": Field("largest_error", "f8", (ANY,)),
            "errors": Field("errors"),
        },
    ),
    "MultilabelTally": RecordFormat(
        "_core.metrics.multilabel:MultilabelTally",
        {
            "rows": Field("rows"),
            "weight": Field("weight"),
            "labels": Field("labels"),
            "counts": Field("counts", "f8", (3, ANY)),
            "row_scores": Field("row_scores", "f8", (ANY,)),
        },
    ),
    "Options": RecordFormat(
        "_reports.report:Options",
        {
            "metricLabel": Field("metricLabel"),
            "beta": Field("beta"),
            "topK": Field("topK"),
            "liftFraction": Field("liftFraction"),
            "numBins": Field("numBins"),
            "throughOrigin": Field("throughOrigin"),
            "quantile": Field("quantile"),
            "classNames": Field("classNames"),
        },
    ),
}

# A saved forest has these arrays, and those of Tree, Binning, Spread, and Neighborhoods or
# PooledErrors.
FOREST_ARRAYS = {
    "starts": Field("starts", "i8", (ANY, 3)),
    "importance_data": Field("importances.data", "f8", (ANY,)),
    "importance_indices": Field("importances.indices", "i4 i8", (ANY,)),
    "importance_indptr": Field("importances.indptr", "i4 i8", (ANY,)),
}

REPORT_CLASS_PATHS = {
    "ClassificationReport": "_reports.classification:ClassificationReport",
    "RegressionReport": "_reports.regression:RegressionReport",
    "MultilabelReport": "_reports.multilabel:MultilabelReport",
}

# The attributes of LinearSettings that a restarted stream must keep.
LINEAR_STREAM_SETTINGS = {
    "loss": Field("loss"),
    "epsilon": Field("epsilon"),
    "quantile": Field("quantile"),
    "intercept": Field("intercept"),
}
