"""What a method's name stands for: a built-in method, a user's, or several joined by `+`."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic.fields import FieldInfo

from limpet.errors import BadValueError, ExtensionError
from limpet.lab.methods import METHODS, Method
from limpet.lab.methods.options import declared_options
from limpet.lab.settings import SETTABLE_KEYS, Settings
from limpet.lab.user_code.classes import class_name, code_of, find_class, revision_of
from limpet.lab.values import unknown


@dataclass(frozen=True)
class MethodSpec:
    parts: Mapping[str, type[Method]]
    """By name, in the order in which their hooks are called. One with a penalty is the last."""

    @property
    def name(self) -> str:
        return "+".join(self.parts)

    @property
    def code(self) -> str | None:
        """Changes when its results may have."""
        codes = [_code(name, part) for name, part in self.parts.items()]
        return "+".join(codes) if any(codes) else None

    @property
    def summary(self) -> str:
        return "; with ".join(part.summary or name for name, part in self.parts.items())

    @property
    def has_penalty(self) -> bool:
        return any(part.overrides("estimator") for part in self.parts.values())

    @property
    def with_strength(self) -> list[str]:
        """The last takes `strength`, and those before it take `other_strengths`."""
        parts = self.parts.items()
        return [name for name, part in parts if part.has_strength or part.overrides("estimator")]

    @property
    def options(self) -> dict[str, FieldInfo]:
        parts = self.parts.values()
        return {key: each for part in parts for key, each in declared_options(part).items()}

    def strengths(self, settings: Settings) -> dict[str, float]:
        names, others = self.with_strength, settings.other_strengths or ()
        if len(others) != len(names[:-1]):
            raise BadValueError(
                f"other_strengths has {len(others)} numbers, but {self.name} takes "
                f"{len(names[:-1])}: one for each method with a strength, except the last."
            )
        return dict(zip(names, (*others, settings.strength), strict=False))


def method_name(method: str | type[Method]) -> str:
    if isinstance(method, str):
        return method
    built_in = [name for name, each in METHODS.items() if each is method]
    return built_in[0] if built_in else class_name(method, Method)


def find_method(method: str | type[Method]) -> MethodSpec:
    names = [_spelling(name) for name in method_name(method).split("+")]
    parts = {name: _find_part(name) for name in names}
    penalised = [name for name in names if parts[name].overrides("estimator")]
    if len(parts) < len(names) or len(penalised) > 1:
        raise BadValueError(
            f"{method!r} holds two penalties, or a method twice. Join different methods, of which "
            "at most one is a penalty, as in replay+ewc-exact."
        )
    return MethodSpec({name: parts[name] for name in sorted(names, key=penalised.__contains__)})


def _spelling(name: str) -> str:
    return name.strip() if ":" in name else name.strip().lower()


def _find_part(name: str) -> type[Method]:
    if name in METHODS:
        return METHODS[name]
    if ":" not in name:
        raise unknown("method", name, METHODS, "Name your own as module:Class.")
    part = find_class(name, Method)
    if hasattr(part, "settings") or not part.defaults.keys() <= set(SETTABLE_KEYS):
        raise ExtensionError(
            f"The method {name!r} misplaces a setting. Put those that `limpet list` shows under "
            "`defaults` and its own under `options`; `settings` is set by the lab."
        )
    return part


def _code(name: str, part: type[Method]) -> str:
    if name not in METHODS:
        return code_of(name, part)
    return f"revision {revision}" if (revision := revision_of(part)) else ""
