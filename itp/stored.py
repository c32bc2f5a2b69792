"""The registry of the classes that a model file may hold."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=type)

CLASS_BY_TAG: dict[str, type] = {}
TAG_BY_CLASS: dict[type, str] = {}


def stored(tag: str) -> Callable[[T], T]:
    """Register a dataclass for model files, under the type tag `tag`.

    The tag and the field names are part of the file format; the class's name and module are not. A field holds None,
    a bool, int, float or str, a numeric NumPy array, another stored dataclass, or a list, tuple or dict of those.
    Anything else is derived in a `cached_property`.
    """

    def register_class(cls: T) -> T:
        CLASS_BY_TAG[tag], TAG_BY_CLASS[cls] = cls, tag
        return cls

    return register_class
