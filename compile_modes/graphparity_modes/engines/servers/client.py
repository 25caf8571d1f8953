"""HTTP to one server. It follows no redirect and uses no proxy, so an API key goes nowhere else."""

import http.client
import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar
from urllib.parse import urlsplit

from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.workers.serve import heartbeat

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_KEY_VARIABLE = "GRAPHPARITY_API_KEY"

# A 500 or a dropped connection is never tried again: a second answer could hide the fault behind it.
_BUSY = (429, 502, 503, 504)
_PAUSES = (0.25, 0.5, 1.0)
_LONGEST_PAUSE = 30.0
_ABSENT = (403, 404, 405, 501)  # a gateway may forbid the pages that it does not pass on
_MAX_BODY_BYTES = 256 * 2**20


class Refused(CouldNotRun):
    """The server answered with an error."""

    status = 0


def read_key(variable: str | None) -> str:
    key = os.environ.get(variable or DEFAULT_KEY_VARIABLE, "").strip()
    if variable and not key:
        raise UsageError(f"api_key_env names {variable}, which is not set; export it")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable or DEFAULT_KEY_VARIABLE} holds a character that no API key has")
    return key


def hide(key: str, text: str) -> str:
    return text.replace(key, "[the API key]") if key else text


class Client:
    def __init__(self, url: str, key: str, timeout: float) -> None:
        self._url, self._key, self._timeout = urlsplit(url), key, timeout

    def json(self, path: str, body: object = None) -> Any:
        """GET, or POST with a body."""
        text = self.text(path, body)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise CouldNotRun(f"it answered {path} with no JSON: {self._excerpt(text)}") from None

    def optional(self, path: str, body: object = None) -> Any:
        """Like `json`, but returns None if the server has no such endpoint."""
        return self._unless_absent(lambda: self.json(path, body))

    def metrics(self) -> str | None:
        return self._unless_absent(lambda: self.text("/metrics"))

    def text(self, path: str, body: object = None) -> str:
        status, retry_after, text = self.send(path, body, self._timeout)
        tries = 1
        while status in _BUSY and tries <= len(_PAUSES):
            asked = float(retry_after) if retry_after.isdecimal() else 0.0
            time.sleep(min(max(asked, _PAUSES[tries - 1]), _LONGEST_PAUSE))
            status, retry_after, text = self.send(path, body, self._timeout)
            tries += 1
        if status == 200:
            return text
        times = f" {tries} times" if tries > 1 else ""
        fix = f"; put its key in {DEFAULT_KEY_VARIABLE}, or name api_key_env" if status in (401, 403) else ""
        refusal = Refused(f"it answered {path} with HTTP {status}{times}: {self._excerpt(text)}{fix}")
        refusal.status = status
        raise refusal

    def send(self, path: str, body: object, timeout: float) -> tuple[int, str, str]:
        """One try: the status, the Retry-After header and the body."""
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._url.netloc, timeout=timeout)
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        method, payload = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            connection.request(method, self._url.path + path, payload, headers)
            response = connection.getresponse()
            raw = response.read(_MAX_BODY_BYTES)
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
            return response.status, response.getheader("Retry-After", ""), raw.decode(errors="replace")
        except TimeoutError:
            raise self._late(timeout) from None
        except (ConnectionResetError, BrokenPipeError, http.client.IncompleteRead):
            raise CouldNotRun(f"it dropped the connection in the middle of {path}") from None
        except (OSError, http.client.HTTPException) as error:
            raise CouldNotRun(f"it cannot be reached ({hide(self._key, first_line(error))})") from None
        finally:
            connection.close()

    def together(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Run the calls concurrently, so that the server batches them, under one deadline."""
        pool, deadline = ThreadPoolExecutor(len(items)), time.monotonic() + self._timeout
        try:
            futures = [pool.submit(function, item) for item in items]
            while True:
                heartbeat()
                done, running = wait(futures, 0.2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not running:
                    return [future.result() for future in futures]
                if time.monotonic() > deadline:
                    raise self._late(self._timeout)
        finally:
            pool.shutdown(wait=False)

    @staticmethod
    def _late(timeout: float) -> CouldNotRun:
        return CouldNotRun(f"it gave no answer within {timeout:g} s; if it is only slow, raise the timeout")

    @staticmethod
    def _unless_absent(fetch: Callable[[], T]) -> T | None:
        try:
            return fetch()
        except Refused as refusal:
            if refusal.status in _ABSENT:
                return None
            raise

    def _excerpt(self, text: str) -> str:
        """The message in any engine's error body, shortened and with the API key hidden."""
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):
            found = text
        for name in ("error", "detail", "message"):
            found = found.get(name) or found if isinstance(found, dict) else found
        return " ".join(hide(self._key, str(found)).split())[:300] or "an empty body"
