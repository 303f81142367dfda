"""Stands before the router, so that no route can forget the key, and every error has one shape."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from expertstream.serve.failures import ApiError, as_api_error, client_left
from expertstream.serve.figures import Figures
from expertstream.serve.sending import send_error

OPEN_PATH = "/health"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, figures: Figures) -> None:
        self._app, self._figures = app, figures
        self._digest = None if key is None else _digest(key.encode(errors="surrogateescape"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def counting(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                self._figures.responded(message["status"])
            await send(message)

        try:
            if scope["path"] != OPEN_PATH:
                self._admit(Headers(scope=scope))
            await self._app(scope, receive, counting)
            return
        except HTTPException as error:
            message = f"{scope['method']} {scope['path']}: {error.detail.lower()}"
            failure = ApiError(error.status_code, "unknown_route", message)
            failure.headers = dict(error.headers or {})
        except (ClientDisconnect, ConnectionError):
            failure = client_left()
        except Exception as error:
            failure = as_api_error(error)
        if not started:
            await send_error(failure, scope, receive, counting)

    def _admit(self, headers: Headers) -> None:
        if self._digest is not None:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            digests = [_digest(key.strip().encode("latin-1")) for key in keys]
            if not any(hmac.compare_digest(digest, self._digest) for digest in digests):
                message = (
                    "the API key is missing or wrong; "
                    "send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
                )
                raise ApiError(401, "invalid_api_key", message)
        elif _is_foreign_page(headers.get("origin", "")):
            message = "a web page of another host may call this server only if it has an API key"
            raise ApiError(403, "foreign_origin", message)


def _digest(key: bytes) -> bytes:
    """Digests are of one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


def _is_foreign_page(origin: str) -> bool:
    """Loopback keeps other machines out, but not a page in this machine's browser."""
    try:
        parts = urlsplit(origin)
    except ValueError:
        return True
    return origin == "null" or (parts.scheme.startswith("http") and not is_loopback(parts.hostname))
