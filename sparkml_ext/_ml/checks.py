"""What values a param accepts."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sparkml_ext._core.metrics.confusion import to_label


class Check(NamedTuple):
    """`convert` gives the value as plain JSON data, or raises TypeError or ValueError."""

    expected: str
    convert: Callable[[Any], Any]

    def apply(self, name: str, value: Any) -> Any:
        try:
            return self.convert(value)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name} must be {self.expected}, but got {value!r}.") from None


def _ensure(condition: object, error: type[Exception] = ValueError) -> None:
    if not condition:
        raise error


def _of_type(expected: str, kinds: Any, convert: Callable[[Any], Any]) -> Check:
    def checked(value: Any) -> Any:
        _ensure(isinstance(value, kinds), TypeError)
        return convert(value)

    return Check(expected, checked)


flag = _of_type("True or False", bool | np.bool_, bool)
text = _of_type("a string", str, str)


def number(
    at_least: float = -math.inf,
    at_most: float = math.inf,
    *,
    above: float = -math.inf,
    below: float = math.inf,
    whole: bool = False,
) -> Check:
    def convert(value: Any) -> float:
        _ensure(isinstance(value, numbers.Real) and not isinstance(value, bool), TypeError)
        _ensure(at_least <= value <= at_most and above < value < below)
        _ensure(not whole or value == int(value), TypeError)
        return int(value) if whole else float(value)

    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    limits = " and ".join(
        f"{words} {bound:,}" for words, bound in bounds.items() if math.isfinite(bound)
    )
    return Check(f"a {'whole ' * whole}number{', ' * bool(limits)}{limits}", convert)


def whole(at_least: float = -math.inf, at_most: float = math.inf) -> Check:
    return number(at_least, at_most, whole=True)


def one_of(*choices: str) -> Check:
    def convert(value: Any) -> str:
        spelled = {choice.lower(): choice for choice in choices}.get(text.convert(value).lower())
        _ensure(spelled)
        return str(spelled)

    return Check(
        " or ".join(map(repr, choices)) if len(choices) < 3 else f"one of {list(choices)}", convert
    )


def list_of(item: Check) -> Check:
    def convert(values: Any) -> list[Any]:
        values = values.toArray() if hasattr(values, "toArray") else values
        _ensure(not isinstance(values, str | Mapping | set), TypeError)
        return [item.convert(value) for value in values]

    return Check(f"a list, each item {item.expected}", convert)


def mapping_of(key: Check, value: Check) -> Check:
    def convert(pairs: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key.convert(name): value.convert(item) for name, item in pairs.items()}

    return _of_type(f"a dict from {key.expected} to {value.expected}", Mapping, convert)


def either(*checks: Check, expected: str = "") -> Check:
    def convert(value: Any) -> Any:
        error: type[Exception] = TypeError
        for check in checks:
            try:
                return check.convert(value)
            except ValueError:
                error = ValueError
            except TypeError:
                pass
        raise error

    return Check(expected or ", or ".join(check.expected for check in checks), convert)


def _convert_numeric_label(value: Any) -> Any:
    number().convert(value)
    return to_label(value if isinstance(value, numbers.Integral) else float(value))


label = either(text, flag, Check("a number", _convert_numeric_label), expected="a class label")
