"""A user's method or benchmark, named as `module:Class`."""

import hashlib
from typing import Any, TypeVar

from limpet.errors import BadValueError
from limpet.lab.user_code.code_digest import code_digest
from limpet.lab.user_code.hooks import check_hooks
from limpet.lab.user_code.importing import import_module_of
from limpet.lab.values import QualifiedName, checked

Base = TypeVar("Base")


def class_name(given: Any, base: type) -> str:
    """`module:Class`, from that text or from the class itself."""
    return str(checked(f"Your own {base.__name__.lower()}", QualifiedName, given))


def find_class(name: str, base: type[Base]) -> type[Base]:
    what, attribute = base.__name__.lower(), class_name(name, base).partition(":")[2]
    module = import_module_of(name, what)
    found = getattr(module, attribute, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise BadValueError(
            f"The module {module.__name__!r} has no subclass of limpet.lab.{base.__name__} named "
            f"{attribute!r}. Check the {what}'s name and its base class."
        )
    check_hooks(name, found, base)
    return found


def revision_of(found: type) -> int:
    """Rises whenever that of the class or of any of its bases does."""
    return sum(vars(base).get("revision", 0) for base in found.__mro__)


def code_of(name: str, found: type) -> str:
    """A digest of the code and the revision of the class that was found under this name."""
    return hashlib.sha256(f"{code_digest(name, found)} {revision_of(found)}".encode()).hexdigest()
