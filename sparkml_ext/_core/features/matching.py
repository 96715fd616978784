"""Which known level a value is at scoring, if it is spelled or typed unlike in training."""

import ctypes
import math
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml_ext._core.features.columns import FeatureColumn

BOOLEAN_TYPES = (bool, np.bool_)
_FLOAT_TYPES = (float, np.floating)
_BOOLEAN_DIGITS = {"false": "0", "true": "1"}
_ASCII_WHITESPACE = "".join(filter(str.isspace, map(chr, range(128))))


def normalize_text(text: str) -> str:
    """Return `text` without surrounding whitespace, in Unicode form NFC."""
    return unicodedata.normalize("NFC", text.strip())


def fold_text(text: str) -> str:
    """Return `normalize_text` of the case-folded `text`."""
    if text.isascii():
        return text.strip().lower()
    return normalize_text(normalize_text(text).casefold())


def format_code(value: Any, column: FeatureColumn) -> str:
    """Return the text that a number or boolean has as a level, as `_spark.columns` casts it."""
    if isinstance(value, BOOLEAN_TYPES):
        return str(value).lower()
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    is_exact = column.data_type is not None and not isinstance(value, _FLOAT_TYPES)
    if value == int(value) and (is_exact or abs(value) < 2**63):
        return str(int(value))
    if 1e-3 <= abs(value) < 1e7:
        return str(float(value))
    return np.format_float_scientific(float(value), trim="0", exp_digits=1).upper().replace("+", "")


def _parse_number(text: str) -> int | float | None:
    try:
        number = int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return None
    return number if abs(number) <= 1e308 else None


class LevelCodes(dict[str, float]):
    """Level -> code. Any other text gets the code of the only level equivalent to it.

    Strings are equivalent if `fold_text` makes them equal. In a column that held numbers or
    booleans in training, spellings of one number are too. A column without a `data_type` comes
    from a version 1 model, whose levels match exactly.
    """

    def __init__(self, column: FeatureColumn, unseen_code: float = math.nan) -> None:
        super().__init__((level, code) for code, level in enumerate(column.levels))
        self._column, self._unseen_code = column, unseen_code
        self._compute_key = fold_text if column.data_type == "string" else self._compute_number_key

    def __missing__(self, text: str) -> float:
        if self._column.data_type is None:
            return self._unseen_code
        return self._codes_by_key.get(self._compute_key(text), self._unseen_code)

    def match_array(self, texts: pa.Array) -> np.ndarray:
        """Return the code of each of `texts`, which are neither null nor levels."""
        codes = np.full(len(texts), self._unseen_code)
        if self._column.data_type is None:
            return codes
        is_candidate = self._find_candidates(texts)
        encoded = texts.filter(pa.array(is_candidate)).dictionary_encode()
        distinct = encoded.dictionary.cast(pa.binary()).to_numpy(zero_copy_only=False).tolist()
        matches = [self[text.decode(errors="surrogateescape")] for text in distinct]
        codes[is_candidate] = np.array(matches, np.float64)[encoded.indices.to_numpy()]
        return codes

    def _find_candidates(self, texts: pa.Array) -> np.ndarray:
        """Return which of `texts` may match. It spares new identifiers a Python call each."""
        if self._column.data_type == "string":
            keys = pc.ascii_lower(pc.ascii_trim(texts, _ASCII_WHITESPACE))
            may_match = pc.or_(
                pc.is_in(keys, self._key_array), pc.invert(pc.string_is_ascii(texts))
            )
        elif self._column.data_type in ("boolean", "float"):
            return np.ones(len(texts), bool)
        else:  # the only level that a plain integer can equal has the same spelling
            may_match = pc.invert(pc.match_substring_regex(texts, r"^-?[1-9]\d{0,17}$"))
        return np.asarray(may_match.to_numpy(zero_copy_only=False))

    @cached_property
    def _key_array(self) -> pa.Array:
        return pa.array(list(self._codes_by_key), pa.string())

    def check_scoring_type(self, type_name: str, is_boolean: bool) -> None:
        """Raise if string levels cannot be told from the numbers or booleans that replace them."""
        level = self._unspellable_levels[is_boolean]
        if level is not None:
            raise TypeError(
                f"Column '{self._column.name}' had type string in training, with levels such as "
                f"{level!r}, but now has type {type_name}, which cannot spell them. Read it as a "
                "string."
            )

    @cached_property
    def _unspellable_levels(self) -> tuple[str | None, str | None]:
        """For numbers and for booleans, a level that shows that they do not match, or None."""
        if self._column.data_type != "string" or not self:
            return None, None
        first_level, texts = self._column.levels[0], {level: fold_text(level) for level in self}
        numbers = {level: _parse_number(text) for level, text in texts.items()}
        numbers = {level: number for level, number in numbers.items() if number is not None}
        respelled = (
            level
            for level, number in numbers.items()
            if format_code(number, self._column).lower() != texts[level]
        )
        has_booleans = not _BOOLEAN_DIGITS.keys().isdisjoint(texts.values())
        return (
            next(respelled, None) if numbers else first_level,
            None if has_booleans else first_level,
        )

    @cached_property
    def _codes_by_key(self) -> dict[str | float, float]:
        codes: dict[str | float, float] = {}
        for level, code in self.items():
            key = self._compute_key(level)
            codes[key] = self._unseen_code if key in codes else code
        return codes

    def _compute_number_key(self, text: str) -> str | float:
        text = fold_text(text)
        number = _parse_number(_BOOLEAN_DIGITS.get(text, text))
        if number is None:
            return text
        return ctypes.c_float(number).value if self._column.is_float32 else number
