"""Params that are stated once: default, range and doc give the keyword, getter, setter and help."""

import difflib
import inspect
import textwrap
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

from pyspark.ml.param import Param, Params, shared

from sparkml_ext._ml.checks import Check

T = TypeVar("T")


class Setting(Param, Generic[T]):
    """None is accepted where it is the default, and means "not given"."""

    def __init__(self, default: Any, doc: str, check: Check, scoring: bool) -> None:
        super().__init__(Params._dummy(), "", f"{doc} Takes {check.expected}.")
        self.default, self.purpose, self.check, self.scoring = default, doc, check, scoring
        self.typeConverter = self.convert

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def convert(self, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        return self.check.apply(self.name, value)

    if TYPE_CHECKING:  # these tell editors the type of the constructor's keyword

        def __get__(self, instance: object, owner: type | None = None) -> Self: ...
        def __set__(self, instance: object, value: T) -> None: ...


def param(default: Any, doc: str, check: Check, *, scoring: bool = False) -> Any:
    """`scoring` marks a param that still has an effect when set on a fitted model."""
    return Setting(default, doc, check, scoring)


def with_default(setting: Setting[T], default: T) -> Any:
    """A base class's param, with another default."""
    return Setting(default, setting.purpose, setting.check, setting.scoring)


@dataclass_transform(kw_only_default=True, eq_default=False)
class Configurable(Params):
    _fitted: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        settings = cls._settings()
        settable = [setting for setting in settings.values() if setting.scoring or not cls._fitted]
        accessors = [_getter(name) for name in settings]
        if not cls.__module__.startswith("sparkml_ext._"):  # or models would inherit the setters
            accessors += [_setter(setting.name) for setting in settable]
        for accessor in accessors:
            if not hasattr(cls, accessor.__name__):
                setattr(cls, accessor.__name__, accessor)
        for name in settings:  # OneVsRest, for one, passes weights only to a HasWeightCol
            if mixin := getattr(shared, f"Has{name[0].upper()}{name[1:]}", None):
                mixin.register(cls)
        if cls.__doc__:
            docs = "\n".join(map(_documented, settable))
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n\nParameters\n----------\n{docs}"
        if not cls._fitted:
            keyword = inspect.Parameter.KEYWORD_ONLY
            keywords = [inspect.Parameter(s.name, keyword, default=s.default) for s in settable]
            cls.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]

    @classmethod
    def _settings(cls) -> dict[str, Setting[Any]]:
        members = {
            name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()
        }
        return {name: value for name, value in members.items() if isinstance(value, Setting)}

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(**{name: setting.default for name, setting in self._settings().items()})
        self._set(**params)

    def setParams(self, **params: Any) -> Self:
        """Set several params by keyword."""
        return self._set(**params)

    def _set(self, **params: Any) -> Self:
        settings = self._settings()
        for name, value in params.items():
            if name not in settings:
                hint = "".join(
                    f" Did you mean {near}?"
                    for near in difflib.get_close_matches(name, settings, 1)
                )
                raise TypeError(f"{type(self).__name__} has no param {name}.{hint}")
            self.set(getattr(self, name), value)
        return self

    def _get(self, name: str) -> Any:
        return self.getOrDefault(getattr(self, name))

    def _get_if_any(self, name: str) -> Any:
        """None if this class has no such param."""
        return self._get(name) if self.hasParam(name) else None

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Params hold closures, which pickle refuses, so they go by name."""
        state = {key: value for key, value in vars(self).items() if not isinstance(value, Setting)}
        for key in ("_paramMap", "_defaultParamMap"):
            state[key] = {setting.name: value for setting, value in state[key].items()}
        return state | {"_params": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copy_params()
        for key in ("_paramMap", "_defaultParamMap"):
            setattr(self, key, {getattr(self, name): value for name, value in state[key].items()})


def _getter(name: str) -> Any:
    def get(self: Configurable) -> Any:
        return self._get(name)

    get.__name__, get.__doc__ = f"get{name[0].upper()}{name[1:]}", f"The value of {name}."
    return get


def _setter(name: str) -> Any:
    def set_(self: Configurable, value: Any) -> Configurable:
        return self._set(**{name: value})

    set_.__name__, set_.__doc__ = f"set{name[0].upper()}{name[1:]}", f"Set {name}."
    return set_


def _documented(setting: Setting[Any]) -> str:
    doc = textwrap.fill(setting.doc, 88, initial_indent="    ", subsequent_indent="    ")
    return f"{setting.name} : default {setting.default!r}\n{doc}"
