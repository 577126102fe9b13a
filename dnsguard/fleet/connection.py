"""Keeps a JetStream connection alive on a background thread, and explains connection failures."""

import asyncio
import itertools
import logging
import re
import ssl
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import nats
from nats.js import JetStreamContext
from nats.js.api import StorageType, StreamConfig, StreamInfo
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError

from dnsguard.config.fleet import Fleet, without_credentials
from dnsguard.core.times import DAY_SECONDS
from dnsguard.errors import InputError

log = logging.getLogger(__name__)

# A sensor publishes to SUBJECT followed by its own name.
STREAM, SUBJECT = "DNSGUARD", "dnsguard.queries."
# A sensor publishes here when JetStream's storage has no room for its batch.
FULL_SUBJECT = "dnsguard.full"
KEPT_SECONDS = 7 * DAY_SECONDS
# A server that has not answered this long after startup is taken to be misconfigured.
FIRST_CONTACT_SECONDS = 15
REPLY_SECONDS = 10
_RETRY_SECONDS = 0.5
_REFUSALS = re.compile("authorization|authentication|permissions violation", re.IGNORECASE)
# JetStream's error codes for an account's and the server's storage limit.
_NO_ROOM = (10002, 10023)
# These error codes have several causes, which only the error's description tells apart.
_NOT_STORED, _BAD_STREAM = 10077, 10052


class SmallLimitError(Exception):
    """The server's message size limit is too small even for an empty batch."""


def is_store_full(error: Exception) -> bool:
    """Return whether an error means that JetStream has reached a storage limit."""
    return isinstance(error, APIError) and (
        error.err_code in _NO_ROOM
        or (error.err_code == _NOT_STORED and "maximum" in str(error.description))
    )


class Connection:
    """A JetStream connection that reconnects by itself, and restarts `work` on each connection."""

    client: nats.NATS

    def __init__(self, settings: Fleet, name: str, inbox_prefix: str = "_INBOX") -> None:
        self.address, self.is_up, self.has_worked = settings.redacted_servers(), False, False
        self._settings, self._started = settings, time.monotonic()
        self._options = _credentials(settings)
        self._options |= {"name": name, "inbox_prefix": inbox_prefix, "tls": _tls_context(settings)}
        self._problem, self._is_refused = "it has not answered", False
        self._logged, self._callback_errors = set[str](), list[Exception]()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._reconnect_forever())
        self._thread = threading.Thread(target=self._run, daemon=True)

    async def work(self, stream: StreamInfo, jetstream: JetStreamContext) -> None:
        """Run the subclass's task on one connection. Call `note_success` once the task works."""
        raise NotImplementedError

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(REPLY_SECONDS)

    def note_success(self) -> None:
        """Mark the connection as up, and log the recovery if a failure was logged before."""
        if self._logged:
            log.info("NATS at %s is reached again.", self.address)
            self._logged.clear()
        self.is_up = self.has_worked = True

    def check(self, patience: float = FIRST_CONTACT_SECONDS) -> None:
        """Raise InputError if the connection has never worked, and was refused or timed out.

        The timeout, `patience`, is in seconds since the connection was created.
        """
        if not self.has_worked and (
            self._is_refused or time.monotonic() - self._started > patience
        ):
            raise InputError(f"Cannot use NATS at {self.address}: {self._problem}.")

    def wait_until_it_works(self) -> None:
        """Block until the first success. Raise InputError on a refusal or a timeout."""
        while not self.has_worked:
            self.check()
            time.sleep(0.01)

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _reconnect_forever(self) -> None:
        """Connect to each server in turn and run `work`, retrying until cancelled."""

        async def report(error: Exception) -> None:
            self._callback_errors.append(error)
            # A refusal is reported only to this callback; the refused request just times out.
            if _REFUSALS.search(str(error)):
                self._note_failure([error], url)

        for url in itertools.cycle(self._settings.servers()):
            self.client = client = nats.NATS()
            self._callback_errors = []
            try:
                await client.connect(
                    without_credentials(url),
                    error_cb=report,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=REPLY_SECONDS // 2,
                    **self._options | _login_from_url(url),
                )
                jetstream = client.jetstream(timeout=REPLY_SECONDS)
                await self.work(await _ensure_stream(jetstream), jetstream)
            except Exception as error:  # After any error, the next connection may succeed.
                self._note_failure([*self._callback_errors, error], url)
            finally:
                self.is_up = False
                with suppress(Exception):
                    await asyncio.wait_for(client.close(), 1)
            await asyncio.sleep(_RETRY_SECONDS)

    def _note_failure(self, errors: list[Exception], url: str) -> None:
        """Record why the connection failed and how to fix it, and log each distinct failure once.

        The first error is taken as the cause, unless the last is an error reply from JetStream.
        """
        settings, error = self._settings, errors[-1 if isinstance(errors[-1], APIError) else 0]
        text = str(error).removeprefix("nats: ").strip("'. ") or "it did not answer"
        is_refused, fix = True, "Check the address, and that nats-server runs"
        if _REFUSALS.search(text) and FULL_SUBJECT in text:
            is_refused, fix = False, "Allow that subject, or a full store stays full"
        elif _REFUSALS.search(text):
            origin = "in the address" if _login_from_url(url) else f"in {settings.credentials}"
            is_given = _login_from_url(url) or settings.credentials
            fix = f"Check the credentials {origin}" if is_given else "Give --credentials FILE"
        elif isinstance(error, ssl.SSLError | nats.errors.SecureConnWantedError):
            fix = "Check --tls-ca and --tls-cert, and that the server has TLS"
        elif isinstance(error, ServiceUnavailableError) and not error.err_code:
            text, fix = "it has no JetStream", "Start nats-server with --jetstream"
        elif isinstance(error, SmallLimitError | nats.errors.MaxPayloadError):
            fix = "Raise the server's max_payload, or the stream's max_msg_size"
        elif isinstance(error, APIError):  # The server has answered, so the address is right.
            is_refused, text = False, error.description or text
            fix = "See JetStream's limits, and the server's log"
            if is_store_full(error):
                text = f"its store is full ({text})"
                fix = "Start the detector, which makes room, or give JetStream more storage"
        else:
            is_refused = False
        self._problem, self._is_refused = f"{text}. {fix}", is_refused
        if self._problem not in self._logged and (self.has_worked or not is_refused):
            self._logged.add(self._problem)
            log.warning("Cannot use NATS at %s: %s. Trying on.", self.address, self._problem)


class _Probe(Connection):
    """A connection that only checks that the stream can be reached."""

    async def work(self, stream: StreamInfo, jetstream: JetStreamContext) -> None:
        self.note_success()


def probe(settings: Fleet) -> None:
    """Raise InputError unless the stream can be reached."""
    connection = _Probe(settings, "dnsguard check")
    connection.start()
    try:
        connection.wait_until_it_works()
    finally:
        connection.stop()


async def _ensure_stream(jetstream: JetStreamContext) -> StreamInfo:
    """Return the stream's info, creating the stream if needed. An existing one is not changed."""
    try:
        return await jetstream.stream_info(STREAM)
    except NotFoundError:
        return await _make_stream(jetstream, DAY_SECONDS)


async def _make_stream(jetstream: JetStreamContext, window: int) -> StreamInfo:
    """Create the stream, halving the duplicate window (in seconds) until the server accepts it.

    A server may limit the duplicate window, and the API does not reveal the limit.
    """
    config = StreamConfig(
        name=STREAM,
        subjects=[f"{SUBJECT}>"],
        storage=StorageType.FILE,
        max_age=KEPT_SECONDS,
        duplicate_window=window,
    )
    try:
        stream = await jetstream.add_stream(config)
    except APIError as error:
        if error.err_code == _BAD_STREAM and "duplicates" in str(error.description) and window > 1:
            return await _make_stream(jetstream, window // 2)
        raise
    if window < DAY_SECONDS:
        log.warning(
            "The server limits duplicate_window, so a batch that is sent again after %d s counts "
            "twice.",
            window,
        )
    return stream


def _login_from_url(url: str) -> dict[str, Any]:
    """Return the nats-py options for the credentials in a URL, if it has any."""
    parts = urlsplit(url)
    login = parts.username and ":".join(filter(None, (parts.username, parts.password)))
    return _login(unquote(login)) if login else {}


def _login(text: str) -> dict[str, Any]:
    """Return the nats-py options for USER:PASSWORD, or for a token if there is no colon."""
    user, colon, password = text.partition(":")
    return {"user": user, "password": password} if colon else {"token": text}


def _credentials(settings: Fleet) -> dict[str, Any]:
    """Return the nats-py options for the credentials file, whose type is told by its content."""
    if not settings.credentials:
        return {}
    try:
        path = Path(settings.credentials).expanduser()
        text = path.read_text("utf-8-sig", "replace").strip()
    except (OSError, RuntimeError, ValueError) as error:  # The "path" may be the password itself.
        cause = error.strerror if isinstance(error, OSError) else "it is no path"
        raise InputError(
            f"Cannot read the credentials for NATS: {cause}. "
            "`credentials` and --credentials take the path of a file that holds them."
        ) from None
    if "BEGIN NATS USER JWT" in text:
        return {"user_credentials": str(path)}
    if re.fullmatch("SU[A-Z2-7]{56}", text):
        return {"nkeys_seed_str": text}
    if len(text.splitlines()) != 1:
        raise InputError(f"{path} must be a .creds file, or hold a seed, USER:PASSWORD or a token.")
    return _login(text)


def _tls_context(settings: Fleet) -> ssl.SSLContext | None:
    """Return a TLS context, or None if neither a CA nor a certificate is configured.

    When given a context, nats-py refuses a server that offers no TLS.
    """
    files = [settings.tls_ca, settings.tls_cert, settings.tls_key]
    ca, certificate, key = (file and str(Path(file).expanduser()) for file in files)
    if not ca and not certificate:
        return None
    try:
        context = ssl.create_default_context(cafile=ca)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        named = " and ".join(filter(None, files))
        raise InputError(f"Cannot use {named} for TLS: {error.strerror}. Give PEM files.") from None
    return context
