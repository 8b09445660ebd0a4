"""The calls that `lmcache-ascend warm` makes to an OpenAI-compatible server."""

import json
import textwrap
from typing import Annotated, Any, TypeVar

import msgspec
import requests

from lmcache_ascend.config.secrets import hide_secrets, redact

_CONNECT_SECONDS = 10.0
_MAX_REASON = 300  # a server's refusal may quote the whole prompt

Reply = TypeVar("Reply")


class ServerError(Exception):
    """The server was not reached, or did not do what was asked."""


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _Completion(msgspec.Struct):
    usage: _Usage


class ApiServer:
    """Its methods raise ServerError, and any thread may call them."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        """The URL may lack its scheme, and may end in `/v1` as an OpenAI client's does."""
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._timeout = timeout

    def first_model(self) -> str:
        return self._call("GET", "models", None, _Models).data[0].id

    def prefill(self, body: dict[str, Any]) -> int:
        """Sends a chat or a completion, and returns the tokens of its prompt."""
        path = "chat/completions" if "messages" in body else "completions"
        return self._call("POST", path, body, _Completion).usage.prompt_tokens

    def _call(self, method: str, path: str, body: Any, kind: type[Reply]) -> Reply:
        url, timeout = f"{self._url}/v1/{path}", (_CONNECT_SECONDS, self._timeout)
        try:
            reply = requests.request(method, url, json=body, headers=self._headers, timeout=timeout)
        except requests.ReadTimeout:
            raise ServerError(f"no answer in {self._timeout:g} s. Raise --timeout") from None
        except (requests.RequestException, ValueError) as error:
            raise ServerError(f"cannot ask {redact(url)}: {_first_cause(error)}") from None
        if reply.status_code == 401:
            raise ServerError(f"{redact(url)} wants another API key. Set VLLM_API_KEY or --api-key")
        if not reply.ok:
            reason = textwrap.shorten(_without_salt(reply.text, body), _MAX_REASON)
            raise ServerError(f"{redact(url)} answered {reply.status_code}: {reason}")
        try:
            return msgspec.json.decode(reply.content, type=kind)
        except msgspec.DecodeError as error:
            raise ServerError(f"{redact(url)} does not answer as vLLM does: {error}") from None


def _without_salt(text: str, body: dict[str, Any] | None) -> str:
    """vLLM's refusal of a malformed request quotes its body, as Python and then JSON write it."""
    if not (body and body.get("cache_salt")):
        return text
    salt = str(body["cache_salt"])
    for form in repr(salt)[1:-1], salt:
        for is_ascii in True, False:
            text = text.replace(json.dumps(form, ensure_ascii=is_ascii)[1:-1], "***")
    return text


def _first_cause(error: BaseException) -> str:
    """`requests` wraps a plain "Connection refused" in three other errors."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return hide_secrets(str(error))
