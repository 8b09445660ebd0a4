"""Reads the attributes of vLLM's objects that decide keys, or that only some releases have.

`getattr` with a default cannot tell a release that never had an attribute from one that has renamed
it. After a rename, the default would give one key to different KV. A `Field` states which releases
have the attribute, and raises `MissingField` if one of those lacks it. The connector's guard then
switches caching off, and logs the error's message.
"""

from dataclasses import dataclass
from typing import Any

from lmcache_ascend.integration.vllm.compat import releases

_ABSENT = object()


class MissingField(Exception):
    """The installed vLLM lacks an attribute that it should have, so keys cannot be trusted."""

    def __init__(self, owner: object, name: str) -> None:
        super().__init__(
            f"this vLLM's {type(owner).__name__} has no `{name}`, without which a hit could "
            "restore the wrong KV. Upgrade lmcache-ascend, or use a tested release of vllm-ascend."
        )


@dataclass(frozen=True)
class Field:
    """An attribute that vLLM has from minor version `since` to `until`, both included.

    Both are releases whose source was read. A release outside them may have the attribute or not.
    Release candidates of vllm-ascend differ within a minor version, so for one of its attributes
    `since` is the first minor version in which every candidate is sure to have it.
    """

    name: str
    since: int = 0
    until: int | None = None  # None: the newest release has it, and later ones are expected to
    default: Any = None  # what a release without the attribute behaves as if it held
    only_on: str | None = None  # the name of a class, if only it and its subclasses have it

    def is_expected_on(self, owner: object) -> bool:
        if owner is None or (self.only_on and not is_a(owner, self.only_on)):
            return False
        minor = releases.vllm_minor_version()
        return self.since <= minor and (self.until is None or minor <= self.until)

    def of(self, owner: object) -> Any:
        """The value, or the default where none is expected. `owner` may be None."""
        value = getattr(owner, self.name, _ABSENT)
        if value is not _ABSENT:
            return value
        if self.is_expected_on(owner):
            raise MissingField(owner, self.name)
        return self.default

    def or_default(self, owner: object) -> Any:
        """Never raises. Only for a use in which the default cannot lead to a wrong hit."""
        return getattr(owner, self.name, self.default)


def is_a(value: object, class_name: str) -> bool:
    """As `isinstance`, for a class that some releases lack or keep in another module."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)
