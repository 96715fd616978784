"""Finding the members of a grid that can share work."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    """The items by equal keys, in their order. Keys need not be hashable."""
    keys: list[object] = []
    groups: list[list[T]] = []
    for item in items:
        if (own := key(item)) not in keys:
            keys.append(own)
            groups.append([])
        groups[keys.index(own)].append(item)
    return groups
