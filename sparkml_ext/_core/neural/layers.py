"""The shape of a network, and the passes forward and back.

All weights lie in one flat array, in MLlib's order: for each layer an (inputs + 1, outputs)
matrix whose last row is the bias.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkml_ext._core.features.matrix import Matrix

# An activation may overwrite its input. It gives its output, and a way to get its derivative.
Activated = tuple[np.ndarray, Callable[[], np.ndarray]]


def _relu(values: np.ndarray) -> Activated:
    np.maximum(values, 0, out=values)
    return values, lambda: values > 0


def _tanh(values: np.ndarray) -> Activated:
    np.tanh(values, out=values)
    return values, lambda: 1 - values * values


def _sigmoid(values: np.ndarray) -> Activated:
    output = 0.5 + 0.5 * np.tanh(0.5 * values)  # which cannot overflow
    return output, lambda: output * (1 - output)


def _gelu(values: np.ndarray) -> Activated:
    """In its usual approximation by tanh."""
    root, bounded = math.sqrt(2 / math.pi), np.clip(values, -10, 10)
    cubic = 0.044715 * bounded * bounded
    gate = 0.5 + 0.5 * np.tanh(root * bounded * (1 + cubic))
    return values * gate, lambda: gate + 2 * root * bounded * gate * (1 - gate) * (1 + 3 * cubic)


ACTIVATIONS = {"relu": _relu, "tanh": _tanh, "sigmoid": _sigmoid, "gelu": _gelu}


@dataclass(frozen=True)
class Shape:
    sizes: tuple[int, ...]  # inputs, hidden layers, outputs
    activations: tuple[str, ...]  # of the hidden layers

    @property
    def size(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(self.sizes))

    def layers(self, flat: np.ndarray) -> list[np.ndarray]:
        """Views of the weights, or of anything laid out like them."""
        layers, start = [], 0
        for inputs, outputs in itertools.pairwise(self.sizes):
            layers.append(flat[start : start + (inputs + 1) * outputs].reshape(-1, outputs))
            start += layers[-1].size
        return layers

    def initial(self, scheme: str, random: np.random.Generator) -> np.ndarray:
        """'auto' is He's variance ahead of a ReLU or GELU, and Xavier's elsewhere."""
        weights = np.zeros(self.size, np.float32)
        for layer, activation in zip(self.layers(weights), (*self.activations, ""), strict=True):
            inputs, outputs = layer[:-1].shape
            he = scheme == "he" or (scheme == "auto" and activation in ("relu", "gelu"))
            random.standard_normal(dtype=np.float32, out=layer[:-1])
            layer *= math.sqrt(2 / (inputs if he else inputs + outputs))
        if scheme == "auto" and self.activations:  # or all first units would bend at the mean
            biases = random.uniform(-1, 1, self.sizes[1])
            self.layers(weights)[0][-1] = biases / math.sqrt(self.sizes[0])
        return weights

    def forward(
        self,
        layers: Sequence[np.ndarray],
        features: Matrix,
        thin: Callable[[tuple[int, ...]], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, Callable[[np.ndarray], list[np.ndarray]]]:
        """The margins, and a function from the loss's slopes at them to each layer's gradient.

        `thin` gives the dropout factors for a hidden layer's output.
        """
        inputs: list[Any] = [features]
        derivatives = []
        for layer, name in zip(layers, self.activations, strict=False):
            output, derivative = ACTIVATIONS[name](_affine(inputs[-1], layer))
            kept = thin(output.shape) if thin else None
            inputs.append(output if kept is None else output * kept)
            derivatives.append((derivative, kept))

        def backward(slopes: np.ndarray) -> list[np.ndarray]:
            gradients = [np.empty_like(layer) for layer in layers]
            ones = np.ones(len(slopes), slopes.dtype)
            for at in reversed(range(len(layers))):
                gradients[at][:-1], gradients[at][-1] = inputs[at].T @ slopes, ones @ slopes
                if at:
                    derivative, kept = derivatives[at - 1]
                    slopes = slopes @ layers[at][:-1].T
                    slopes *= derivative() if kept is None else derivative() * kept
            return gradients

        return _affine(inputs[-1], layers[-1]), backward


def _affine(inputs: Matrix, layer: np.ndarray) -> np.ndarray:
    output = inputs @ layer[:-1]
    output += layer[-1]
    return output
