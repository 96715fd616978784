"""Python dates and times as seconds since 1970, cast to the column's type in training.

A `timestamp` is an instant. A `date` or `timestamp_ntz` is a wall-clock time, counted as if in
UTC. The training session's time zone converts between the two.
"""

import datetime
import functools
import re
import time
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from sparkml_ext._core.features.columns import FeatureColumn

_SECONDS_PER_DAY = 86_400
_EPOCH = datetime.datetime(1970, 1, 1)
# Spark's fixed zones: Z, UTC, +8, -08:00, GMT+0530, UT+01:02:03.
_FIXED_ZONE = re.compile(r"(?:Z|UTC?|GMT)?(?:([+-])(\d\d?):?(\d\d?)?:?(\d\d)?)?")


def convert_time(value: Any, column: FeatureColumn) -> float:
    """Return the feature value of one date or time."""
    if isinstance(value, np.datetime64) or (hasattr(value, "tz") and value.tz is None):
        seconds = (np.datetime64(value, "us") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        is_wall_clock = True
    elif not isinstance(value, datetime.date):
        raise TypeError(f"Feature '{column.name}' should be a date or time, but got {value!r}.")
    elif not isinstance(value, datetime.datetime):
        seconds = (value - _EPOCH.date()).total_seconds()
        if column.time_zone is None:
            return seconds
        is_wall_clock = True
    elif value.tzinfo is None and column.wall_clock:
        seconds, is_wall_clock = (value - _EPOCH).total_seconds(), True
    else:  # a naive datetime is local time, as it is when PySpark collects a timestamp
        seconds, is_wall_clock = datetime.datetime.timestamp(value), False
    if get_shift := _choose_shift(is_wall_clock, column):
        seconds += get_shift(seconds)
    return float(_truncate_to_date(seconds, column))


def convert_times(seconds: np.ndarray, is_wall_clock: bool, column: FeatureColumn) -> np.ndarray:
    """Return the feature values of wall-clock times or of instants. NaN is missing."""
    if get_shift := _choose_shift(is_wall_clock, column):
        days, day_indices = np.unique(np.nan_to_num(seconds) // _SECONDS_PER_DAY, False, True)
        starts = (days * _SECONDS_PER_DAY).tolist()
        first_shifts = np.array([get_shift(start) for start in starts])
        last_shifts = np.array([get_shift(start + _SECONDS_PER_DAY - 1) for start in starts])
        shifts = first_shifts[day_indices]
        # Only the days on which the offset changes need a look-up for each row.
        in_transition = (first_shifts != last_shifts)[day_indices] & ~np.isnan(seconds)
        shifts[in_transition] = [get_shift(value) for value in seconds[in_transition].tolist()]
        seconds = seconds + shifts
    return np.asarray(_truncate_to_date(seconds, column))


def _truncate_to_date(seconds: Any, column: FeatureColumn) -> Any:
    return seconds // _SECONDS_PER_DAY * _SECONDS_PER_DAY if column.data_type == "date" else seconds


def _choose_shift(is_wall_clock: bool, column: FeatureColumn) -> Callable[[float], float] | None:
    """Return a function from a time to the seconds to add to it, or None if there are none."""
    if is_wall_clock == column.wall_clock:
        return None
    if column.time_zone is None:  # a version 1 model
        if is_wall_clock and (time.timezone or time.altzone):
            raise ValueError(
                f"Feature '{column.name}' has times without a zone, which may be in UTC or local. "
                "Say which, as with pandas' tz_localize."
            )
        return None
    zone = _parse_zone(column.time_zone)
    return functools.partial(_get_shift_to_instant if is_wall_clock else _get_shift_to_wall, zone)


def _get_shift_to_instant(zone: Any, seconds: float) -> float:
    """As in Spark, a repeated or skipped wall-clock time takes the offset before the transition."""
    return -float(zone.utcoffset(_EPOCH + datetime.timedelta(0, seconds // 1)).total_seconds())


def _get_shift_to_wall(zone: Any, seconds: float) -> float:
    utc_time = _EPOCH + datetime.timedelta(0, seconds // 1)
    return float(zone.fromutc(utc_time.replace(tzinfo=zone)).utcoffset().total_seconds())


@functools.cache
def _parse_zone(zone_id: str) -> datetime.tzinfo:
    if match := _FIXED_ZONE.fullmatch(zone_id):
        hours, minutes, seconds = (int(part or 0) for part in match.groups()[1:])
        offset = datetime.timedelta(hours=hours, minutes=minutes, seconds=seconds)
        return datetime.timezone(-offset if match[1] == "-" else offset)
    try:
        return zoneinfo.ZoneInfo(zone_id)
    except zoneinfo.ZoneInfoNotFoundError:
        raise ValueError(
            f"The model was trained in the time zone {zone_id!r}, which Python's zoneinfo does not "
            "know. Pass a timestamp feature with a zone, as from pandas' tz_localize, and a date "
            "or timestamp_ntz feature without one."
        ) from None
