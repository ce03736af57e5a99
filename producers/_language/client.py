"""Requests to a server that the user runs: many at once, with a few retries."""

import contextlib
import http.client
import json
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from gensocket.kit import UsageError

KEY = "GENSOCKET_API_KEY"
_PAUSES = (0, 0.5, 2, 8)
"""Seconds before each try."""
_CONNECT_SECONDS, _ANSWER_SECONDS = 10, 600
_BUSY = (408, 429, 500, 502, 503, 504)
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


def check_url(url: Any) -> str:
    """The server's root, without `/v1`."""
    if set(str(url)) & set("@?"):  # The url is shown and recorded, so it is not repeated here.
        raise UsageError(f"url must hold no password or query. Put a key in {KEY}.")
    with contextlib.suppress(ValueError):
        parts = urlsplit(str(url).strip())
        if parts.scheme in _CONNECTIONS and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/").removesuffix("/v1")
    raise UsageError(f"url must be like http://127.0.0.1:8000/v1, not {url!r}.")


class Client:
    """Follows no redirect and uses no proxy, so the key goes to `url` alone."""

    def __init__(self, url: str, parallel: int) -> None:
        self._url, self._key = url, os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY} has a character that no key has. Set it again.")
        self.threads = ThreadPoolExecutor(parallel, "gensocket-chat")
        self._sockets: set[socket.socket] = set()
        self._closed = threading.Event()

    def ask(self, path: str, body: Any = None) -> Any:
        """The reply's JSON."""
        for pause in _PAUSES:
            self._closed.wait(pause)
            try:
                status, reply = self._send(path, body)
            except (OSError, http.client.HTTPException) as error:
                fault = f"does not answer ({self._quoted(str(error))}). Check that it is running."
                continue
            if status == 200:
                return json.loads(reply)
            fix = f"Set {KEY} to its key." if status in (401, 403) else "Check url and its log."
            fault = f"answered {path} with {status}: {self._quoted(reply)}. {fix}"
            if status not in _BUSY:
                break
        raise self.error(fault)

    def _send(self, path: str, body: Any) -> tuple[int, str]:
        parts, headers = urlsplit(self._url + path), {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        with contextlib.ExitStack() as stack:
            link = _CONNECTIONS[parts.scheme](parts.netloc, timeout=_CONNECT_SECONDS)
            stack.callback(link.close)
            if not self._closed.is_set():
                link.connect()
                self._sockets.add(link.sock)
                stack.callback(self._sockets.discard, link.sock)
            if self._closed.is_set():
                raise self.error("is no longer needed.")
            link.sock.settimeout(_ANSWER_SECONDS)
            link.request("POST" if body else "GET", parts.path, body and json.dumps(body), headers)
            reply = link.getresponse()
            return reply.status, reply.read().decode(errors="replace")

    @contextlib.contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Report a reply of another form."""
        try:
            yield
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self.error(f"did not give {what}. Use a recent vLLM or llama.cpp.") from error

    def _quoted(self, text: str) -> str:
        return repr((text.replace(self._key, "***") if self._key else text)[:300])

    def error(self, fault: str) -> UsageError:
        return UsageError(f"The server at {self._url} {fault}")

    def close(self) -> None:
        """Ends the requests that are under way, and does not wait for their answers."""
        self._closed.set()
        for one in list(self._sockets):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self.threads.shutdown(cancel_futures=True)
