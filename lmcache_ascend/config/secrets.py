"""Keeps passwords and keys out of whatever is shown."""

import re
from collections.abc import Iterator, Mapping

MAX_QUOTED = 80
_SECRET_KEY = re.compile(r"pass|secret|token|credential|key(_id)?$|_key|connection_string", re.I)


def redact(text: str) -> str:
    """Hides the credentials and the query of a URL, however badly it is formed."""
    scheme, separator, rest = text.partition("://") if "://" in text else ("", "", text)
    credentials, at, place = rest.rpartition("@")
    if "?" in credentials:
        return f"{scheme}{separator}***"
    place, query, _ = place.partition("?")
    return f"{scheme}{separator}{at and '***@'}{place}{query and '?***'}"


def quoted(value: object) -> str:
    """A user's key or value for a message: redacted, cut short and on one line."""
    text = redact(str(value))
    return repr(text if len(text) <= MAX_QUOTED else f"{text[:MAX_QUOTED]}...")


def hide_secrets(text: str, *options: object) -> str:
    """Hides URLs' credentials and the secrets among `options` in another library's error text."""
    text = re.sub(r"\b[\w+-]+://[^\s'\"]+", lambda url: redact(url[0]), text)
    for secret in sorted(_secrets(list(options)), key=len, reverse=True):
        # Blanking a letter or two inside every word would only spell them out.
        pattern = re.escape(secret) if len(secret) > 3 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return re.sub(r"[^/\s]*:[^/\s]*@", "***@", text)


def _secrets(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, key)
    elif value and _SECRET_KEY.search(key):
        yield str(value)
