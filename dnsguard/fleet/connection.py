"""A thread that keeps a connection to JetStream for one task, and says what stands in its way."""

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

STREAM, SUBJECT = "DNSGUARD", "dnsguard.queries."  # The sensor's name ends the subject.
FULL_SUBJECT = "dnsguard.full"  # Where a sensor says that the store has no room for its batch.
KEPT_SECONDS = 7 * DAY_SECONDS
FIRST_CONTACT_SECONDS = 15  # An address that is silent so long from the start counts as wrong.
REPLY_SECONDS = 10
_RETRY_SECONDS = 0.5
_REFUSALS = re.compile("authorization|authentication|permissions violation", re.IGNORECASE)
_NO_ROOM = (10002, 10023)  # JetStream's codes for an account's limit and for the server's.
_NOT_STORED, _BAD_STREAM = 10077, 10052  # Codes with several causes, which the description tells.


class SmallLimitError(Exception):
    """The server takes no message as large as an empty batch."""


def is_store_full(error: Exception) -> bool:
    return isinstance(error, APIError) and (
        error.err_code in _NO_ROOM
        or (error.err_code == _NOT_STORED and "maximum" in str(error.description))
    )


class Connection:
    """Subclasses give the task. It starts again with each connection."""

    client: nats.NATS

    def __init__(self, settings: Fleet, name: str, consumer: str = "_INBOX") -> None:
        self.address, self.is_up, self.has_worked = settings.shown_server(), False, False
        self._settings, self._started = settings, time.monotonic()
        self._options = _credentials(settings)
        self._options |= {"name": name, "inbox_prefix": consumer, "tls": _tls_context(settings)}
        self._trouble, self._is_refused = "it has not answered", False
        self._said, self._reported = set[str](), list[Exception]()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._keep())
        self._thread = threading.Thread(target=self._run, daemon=True)

    async def work(self, stream: StreamInfo, jetstream: JetStreamContext) -> None:
        """Call `note_success` once it is seen to work."""
        raise NotImplementedError

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(REPLY_SECONDS)

    def note_success(self) -> None:
        if self._said:
            log.info("NATS at %s is reached again.", self.address)
            self._said.clear()
        self.is_up = self.has_worked = True

    def check(self, patience: float = FIRST_CONTACT_SECONDS) -> None:
        """Raise if it has never worked, and is refused or out of patience."""
        if not self.has_worked and (
            self._is_refused or time.monotonic() - self._started > patience
        ):
            raise InputError(f"Cannot use NATS at {self.address}: {self._trouble}.")

    def wait_until_it_works(self) -> None:
        while not self.has_worked:
            self.check()
            time.sleep(0.01)

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _keep(self) -> None:
        async def report(error: Exception) -> None:
            self._reported.append(error)
            if _REFUSALS.search(str(error)):  # The request that it refuses only times out.
                self._note_failure([error], url)

        for url in itertools.cycle(self._settings.servers()):
            self.client = client = nats.NATS()
            self._reported = []
            try:
                await client.connect(
                    without_credentials(url),
                    error_cb=report,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=REPLY_SECONDS // 2,
                    **self._options | _login_in(url),
                )
                jetstream = client.jetstream(timeout=REPLY_SECONDS)
                await self.work(await _stream(jetstream), jetstream)
            except Exception as error:  # Whatever it is, the next connection may do better.
                self._note_failure([*self._reported, error], url)
            finally:
                self.is_up = False
                with suppress(Exception):
                    await asyncio.wait_for(client.close(), 1)
            await asyncio.sleep(_RETRY_SECONDS)

    def _note_failure(self, errors: list[Exception], url: str) -> None:
        """The first error is the cause of the others, unless the last is JetStream's own answer."""
        settings, error = self._settings, errors[-1 if isinstance(errors[-1], APIError) else 0]
        text = str(error).removeprefix("nats: ").strip("'. ") or "it did not answer"
        is_refused, fix = True, "Check the address, and that nats-server runs"
        if _REFUSALS.search(text) and FULL_SUBJECT in text:
            is_refused, fix = False, "Allow that subject, or a full store stays full"
        elif _REFUSALS.search(text):
            origin = "in the address" if _login_in(url) else f"in {settings.credentials}"
            is_given = _login_in(url) or settings.credentials
            fix = f"Check the credentials {origin}" if is_given else "Give --credentials FILE"
        elif isinstance(error, ssl.SSLError | nats.errors.SecureConnWantedError):
            fix = "Check --tls-ca and --tls-cert, and that the server has TLS"
        elif isinstance(error, ServiceUnavailableError) and not error.err_code:
            text, fix = "it has no JetStream", "Start nats-server with --jetstream"
        elif isinstance(error, SmallLimitError | nats.errors.MaxPayloadError):
            fix = "Raise the server's max_payload, or the stream's max_msg_size"
        elif isinstance(error, APIError):  # It has answered, so the address is right.
            is_refused, text = False, error.description or text
            fix = "See JetStream's limits, and the server's log"
            if is_store_full(error):
                text = f"its store is full ({text})"
                fix = "Start the detector, which makes room, or give JetStream more storage"
        else:
            is_refused = False
        self._trouble, self._is_refused = f"{text}. {fix}", is_refused
        if self._trouble not in self._said and (self.has_worked or not is_refused):
            self._said.add(self._trouble)
            log.warning("Cannot use NATS at %s: %s. Trying on.", self.address, self._trouble)


class _Probe(Connection):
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


async def _stream(jetstream: JetStreamContext) -> StreamInfo:
    """One that the operator has made is left as it is."""
    try:
        return await jetstream.stream_info(STREAM)
    except NotFoundError:
        return await _make_stream(jetstream, DAY_SECONDS)


async def _make_stream(jetstream: JetStreamContext, window: int) -> StreamInfo:
    """A server may limit the duplicate window. The API does not tell how far, so it is halved."""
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


def _login_in(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    login = parts.username and ":".join(filter(None, (parts.username, parts.password)))
    return _login(unquote(login)) if login else {}


def _login(text: str) -> dict[str, Any]:
    user, colon, password = text.partition(":")
    return {"user": user, "password": password} if colon else {"token": text}


def _credentials(settings: Fleet) -> dict[str, Any]:
    """A file's kind goes by its content."""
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
    """With one, nats-py refuses a server that offers no TLS."""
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
