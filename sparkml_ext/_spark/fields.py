"""Expressions as SQL text. A method of Column makes twenty calls to the JVM, and text makes one."""

import re
import uuid
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

# Spark expands ${...} even between backticks, so no other name of the user's enters the text.
_HARMLESS = re.compile(r"[\w .-]+")
_PLAIN = re.compile(r"\w+", re.ASCII)


class Field(NamedTuple):
    sql: str
    # What text cannot say, by its name in `sql`.
    inputs: Mapping[str, Column] = MappingProxyType({})

    @classmethod
    def of(cls, column: Column) -> "Field":
        name = temporary_name()
        return cls(name, {name: column})

    @classmethod
    def named(cls, name: str) -> "Field":
        if _PLAIN.fullmatch(name):
            return cls(quoted(name))
        # With spark.sql.parser.quotedRegexColumnNames, any other quoted name is a regex.
        if _HARMLESS.fullmatch(name):
            return cls(f"IDENTIFIER('{quoted(name)}')")
        return cls.of(F.col(quoted(name)))

    def within(self, template: str) -> "Field":
        """Each {0} in the template stands for this field."""
        return Field(template.format(self.sql), self.inputs)

    def unwrapped(self) -> "Field":
        """The struct in which a vector is stored."""
        return Field.of(F.unwrap_udt(self.inputs[self.sql] if self.inputs else F.expr(self.sql)))


Fields = dict[str, Field]


def quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def temporary_name() -> str:
    return f"temporary_{uuid.uuid4().hex[:16]}"


def select(frame: DataFrame, fields: Fields) -> DataFrame:
    return _with_inputs(frame, fields)[0].selectExpr(*_aliased(fields, ""))


def beside(frame: DataFrame, fields: Fields, prefix: str) -> tuple[DataFrame, list[str]]:
    """All columns, then the fields under prefixed names; and the names of all that were added."""
    frame, inputs = _with_inputs(frame, fields)
    added = [*inputs, *(prefix + key for key in fields)]
    return frame.selectExpr("*", *_aliased(fields, prefix)), added


def _with_inputs(frame: DataFrame, fields: Fields) -> tuple[DataFrame, list[str]]:
    inputs = {name: column for field in fields.values() for name, column in field.inputs.items()}
    return frame.withColumns(inputs) if inputs else frame, list(inputs)


def _aliased(fields: Fields, prefix: str) -> list[str]:
    return [f"{field.sql} AS `{prefix}{key}`" for key, field in fields.items()]
