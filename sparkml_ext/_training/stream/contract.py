"""What a restart of a stream may not change. A record stores it as JSON."""

from typing import Any

FEATURES, KINDS, LABEL_TYPE = "features", "kinds of features", "label type"

Contract = dict[str, Any]


class StreamStateError(RuntimeError):
    """Going on would skip rows, count them twice, or mix two streams."""


def get_feature_kinds(contract: Contract) -> dict[str, str | None]:
    """By lower-case name. A DStream's kinds are unknown until a batch has shown them."""
    names = contract.get(FEATURES, [])
    return dict(zip(names, contract.get(KINDS) or [None] * len(names), strict=True))


def merge_contracts(
    stored: Contract, current: Contract, location: str, columns_may_change: bool = False
) -> Contract:
    """Return `current`, completed by `stored`. Raise StreamStateError where they conflict."""

    def refuse(name: str, trained: object, actual: object, remedy: str = "") -> StreamStateError:
        return StreamStateError(
            f"The model in '{location}' was trained with {name} {trained}, but this stream has "
            f"{actual}. {remedy or 'Use another checkpointLocation.'}"
        )

    for name, value in current.items():
        if name not in (FEATURES, KINDS) and _normalize(name, stored.get(name)) != value:
            raise refuse(name, stored.get(name), value)
    stored_kinds, kinds = get_feature_kinds(stored), get_feature_kinds(current)
    if stored_kinds.keys() != kinds.keys() and not columns_may_change:
        remedy = "To add or drop columns and keep what was learned, pass newStream=True to trainOn."
        raise refuse(FEATURES, stored[FEATURES], current[FEATURES], remedy)
    for name, kind in kinds.items():
        if kind and stored_kinds.get(name) not in (None, kind):
            raise refuse(f"column '{name}' of the kind", stored_kinds[name], kind)
    merged_kinds = [kinds[name] or stored_kinds.get(name) for name in current[FEATURES]]
    return stored | current | {KINDS: merged_kinds}


def _normalize(name: str, value: Any) -> Any:
    """Version 1 stored a string label's type with its collation."""
    return value.split()[0] if name == LABEL_TYPE and value else value
