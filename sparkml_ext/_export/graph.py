"""Building an ONNX graph, one operator at a time."""

from typing import Any

import numpy as np

from sparkml_ext import __version__

try:
    from onnx import ModelProto, TensorProto, helper, numpy_helper
except ImportError:
    raise ImportError("toOnnx needs onnx. Install sparkml_ext with its [onnx] extra.") from None

DOUBLE, INT64, STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
FLOAT = TensorProto.FLOAT
ML = "ai.onnx.ml"
_MOST_BYTES = 2**31 - 2**20  # of one protobuf message


class Graph:
    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, kind: int, *shape: int) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
        return name

    def output(self, name: str, value: str, like: np.ndarray) -> None:
        """`like` has the type and the shape of one row's result."""
        if name in (taken.name for taken in self._inputs):
            raise ValueError(f"The feature column '{name}' has the name of an ONNX output.")
        kind = STRING if like.dtype.kind in "OU" else helper.np_dtype_to_tensor_dtype(like.dtype)
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, kind, ["rows", *like.shape]))

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input is the name of a value, or else a constant. Gives the name of the result."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        result = f"sparkml_ext/{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def _constant(self, value: Any) -> str:
        self._constants.append(tensor(value, f"sparkml_ext/constant_{len(self._constants)}"))
        return str(self._constants[-1].name)

    def model(self) -> ModelProto:
        if sum(part.ByteSize() for part in (*self._nodes, *self._constants)) > _MOST_BYTES:
            raise too_large()
        graph = helper.make_graph(
            self._nodes, "sparkml_ext", self._inputs, self._outputs, self._constants
        )
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(ML, 3)],
            ir_version=8,
            producer_name="sparkml_ext",
            producer_version=__version__,
        )


def tensor(value: Any, name: str | None = None) -> TensorProto:
    array = np.asarray(value)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)


def too_large() -> ValueError:
    return ValueError(
        "The model is too large for ONNX, whose files end at 2 GB. Lower numTrees or maxDepth."
    )
