"""Keeps passwords and keys out of whatever is shown."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote, unquote

MAX_QUOTED = 80
_SECRET_KEY = re.compile(r"pass|secret|token|credential|key(_id)?$|_key|connection_string", re.I)
# Variables and vLLM's options have more words for a secret, and some that only look like one.
_SECRET_NAME = re.compile(rf"{_SECRET_KEY.pattern}|auth(?!or(?!iz))|cookie|_(pwd?|ak|sk)$", re.I)
_COUNT_NAME = re.compile(r"tokens|per.token|token.(id|budget|threshold)", re.I)
_SWITCHES = ("0", "1", "true", "false")
_URL_PASSWORD = re.compile(r"://(?:[^:/\s]*:|(?=[^:/\s]+@))(.+)@")  # or a token alone
_URL_OPTION = re.compile(r"[?&]([\w-]+)=([^&\s]+)")
# A label such as `password=`, `--api-key ` or `Bearer `, and then a value that is not yet hidden.
_LABELLED = re.compile(
    r"""((?:passw(?:or)?d|secret|(?:api|access|secret)[-_]?key|(?<![a-z])token|authorization)
    (?:['"]?\ ?[:=]\ ?) | --(?:api[-_]key|hf[-_]token)\ (?!-) | \bBearer\ )
    (?!['"]?\*\*\*|None\b) ('[^'\n]*' | "[^"\n]*" | \[[^]\n]*] | (?:Bearer\ |Basic\ )?\S+)""",
    re.I | re.X,
)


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
        text = re.sub(_pattern(secret), "***", text)
    return re.sub(r"(?<![^/\s])[^/\s]*:[^/\s]*@", "***@", text)


def hide_in_log(text: str, secrets: Iterable[str]) -> str:
    """Hides these secrets however they are escaped, and any value that `text` labels as one."""
    forms = {
        form
        for secret in secrets
        for part in (secret, *secret.splitlines())
        for form in (part, unquote(part), json.dumps(part)[1:-1], repr(part)[1:-1], _in_url(part))
        if form.strip()
    }
    # The secrets go first, since hiding a URL or a label could leave a part of one behind.
    for form in sorted(forms, key=len, reverse=True):
        text = re.sub(_pattern(form), "***", text)
    return _LABELLED.sub(r"\1***", hide_secrets(text))


def find_secrets(value: object, name: str = "") -> Iterator[str]:
    """The secrets in variables or options, also inside their URLs and JSON."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from find_secrets(item, name if _is_secret_name(name) else str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_secrets(item, name)
    elif value:
        text = str(value).strip()
        yield from _URL_PASSWORD.findall(text)
        yield from find_secrets(dict(_URL_OPTION.findall(text)))
        is_count = text.isdecimal() and _COUNT_NAME.search(name)
        if _is_secret_name(name) and not is_count and text.lower() not in _SWITCHES:
            yield from {text, text.strip("'\"")}
        if text.lstrip("'").startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                yield from find_secrets(json.loads(text.strip("'")), name)


def secrets_on_command_line(words: Iterable[str]) -> Iterator[str]:
    """An option may have several values, as vLLM's --api-key does."""
    name = ""
    for word in words:
        if word.startswith("-"):
            name, _, word = word.partition("=")
        yield from find_secrets(word, name)


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?i)tokenizer|bypass", "", name).replace("-", "_")))


def _in_url(secret: str) -> str:
    return quote(secret, safe="", errors="surrogateescape")


def _pattern(secret: str) -> str:
    # Blanking a letter or two inside every word would only spell them out.
    return re.escape(secret) if len(secret) > 3 else rf"(?<!\w){re.escape(secret)}(?!\w)"


def _secrets(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, key)
    elif value and _SECRET_KEY.search(key):
        yield str(value)
