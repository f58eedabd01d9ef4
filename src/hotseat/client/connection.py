"""One reservation's WebSocket, which mirrors the gateway's request in a local one."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec
from msgspec.structs import replace

from hotseat.client.address import CONNECT_TIMEOUT_S, GatewayAddress, GatewayUnreachable
from hotseat.client.protocol import (
    RECONNECT_INTERVAL_S,
    RESERVE_PATH,
    ClientMessage,
    ErrorMessage,
    GrantedMessage,
    PreemptionMessage,
    ReleaseRunSlotMessage,
    ReserveMessage,
    ResumedMessage,
    WaitingMessage,
    YieldMessage,
)
from hotseat.core import LeaseRecord, LeaseState, Request, RequestState, ResumeRequest
from hotseat.errors import Closed, Error
from hotseat.json_depth import check_json_depth
from hotseat.lease.context import find_running_loop
from hotseat.lease.options import MessageCallback

CLOSE_TIMEOUT_S = 1.0
REFUSED_RETRY_INTERVAL_S = 1.0

_decoder = msgspec.json.Decoder(WaitingMessage | GrantedMessage | PreemptionMessage | ResumedMessage | ErrorMessage)
_open_connections: set[ReservationConnection] = set()


class ReservationConnection:
    """Connects and sends `first_message` at once. It updates `request` as the core would for a local request.

    If the connection is lost after the grant, the holder continues, and the connection reserves again when it can.
    """

    def __init__(
        self, address: GatewayAddress, request: Request, first_message: ClientMessage, on_lost: MessageCallback
    ) -> None:
        self.waiting_message = WaitingMessage(0, "")  # the latest of each type
        self.granted_message = GrantedMessage((), {})
        self._address = address
        self._request = request
        self._first_message = first_message
        self._is_reserved = False  # the current socket has had its grant
        self._on_lost = on_lost
        self._lease = LeaseRecord(request.spec)  # given to the request at the grant
        self._resume_request: ResumeRequest | None = None
        self._outgoing_messages: asyncio.Queue[ClientMessage | None] = asyncio.Queue()  # None closes the socket
        self._file_descriptor: int | None = None
        self._is_closing = False
        self._closed = threading.Event()
        self._loop = _get_background_loop()
        _open_connections.add(self)
        self._task = asyncio.run_coroutine_threadsafe(self._run_connection(), self._loop)

    def yield_lease(self, resume_request: ResumeRequest) -> None:
        resume_request.state, self._resume_request = RequestState.WAITING, resume_request
        if self._closed.is_set():
            self._end_resume_request()
        else:
            self._enqueue_message(YieldMessage())

    def release_run_slot(self) -> None:
        if self._lease.has_run_slot and not self._closed.is_set():
            self._lease.has_run_slot = False
            self._enqueue_message(ReleaseRunSlotMessage())

    def close(self) -> None:
        self._is_closing = True
        if not self._closed.is_set():
            self._enqueue_message(None)
            # Wait, so that the caller's next request finds the reservation released, but never block an event loop.
            if not find_running_loop():
                self._closed.wait(CLOSE_TIMEOUT_S)

    def close_after_fork(self) -> None:
        """Drop a child process's copy of the socket, and leave the parent's connection open."""
        self._lease.preemptor = None
        self._closed = threading.Event()  # another thread of the parent may have held the old one's lock
        self._closed.set()
        if self._file_descriptor is not None:
            with Path(os.devnull).open() as null_file:
                os.dup2(null_file.fileno(), self._file_descriptor)

    def _enqueue_message(self, message: ClientMessage | None) -> None:
        self._loop.call_soon_threadsafe(lambda: self._outgoing_messages.put_nowait(message))

    async def _run_connection(self) -> None:
        error: Error = Closed(f"The connection to {self._address.url} failed.")
        try:
            error = await self._run_socket(self._first_message)
            while self._request.state is RequestState.GRANTED and not self._is_closing:
                await self._wait_to_reconnect(error)
                error = await self._run_socket(self._build_renewal_message())
        finally:
            self._end_request(error)

    async def _wait_to_reconnect(self, error: Error) -> None:
        """Let the holder run without its reservation."""
        was_reserved, self._is_reserved, self._lease.preemptor = self._is_reserved, False, None
        self._end_resume_request()
        _notify_request(self._request)
        if was_reserved:
            name = self._request.spec.name
            self._loop.call_soon(self._on_lost, f"{error} {name} continues to run, and reserves again when it can.")
        self._outgoing_messages = asyncio.Queue()
        is_down = was_reserved or isinstance(error, GatewayUnreachable | Closed)
        with suppress(TimeoutError):
            async with asyncio.timeout(RECONNECT_INTERVAL_S if is_down else REFUSED_RETRY_INTERVAL_S):
                await self._outgoing_messages.get()  # `close` ends the wait

    def _build_renewal_message(self) -> ClientMessage:
        message = self._first_message
        if isinstance(message, ReserveMessage):
            return replace(message, devices=self.granted_message.devices, is_renewal=True, is_detached=True)
        return message

    async def _run_socket(self, first_message: ClientMessage) -> Error:
        """Return the reason why the socket closed or could not be opened."""
        closed_error = Closed(f"The gateway at {self._address.url} closed the connection.")
        self._outgoing_messages = asyncio.Queue()
        self._outgoing_messages.put_nowait(first_message)
        self._end_resume_request()  # its `YieldMessage` may have been in the previous queue
        if self._is_closing:
            return closed_error
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=2 * CONNECT_TIMEOUT_S)) as session,
                session.ws_connect(self._address.url + RESERVE_PATH, headers=self._address.headers) as socket,
            ):
                self._file_descriptor = socket.get_extra_info("socket").fileno()
                return await self._exchange_messages(socket) or closed_error
        except aiohttp.WSServerHandshakeError as cause:
            return await asyncio.to_thread(self._fetch_handshake_error, cause)
        except (aiohttp.ClientError, OSError, TimeoutError, msgspec.DecodeError) as cause:
            return self._address.build_unreachable_error(cause)
        finally:
            self._file_descriptor = None

    async def _exchange_messages(self, socket: aiohttp.ClientWebSocketResponse) -> Error | None:
        """Run until the socket closes. Return the error that the gateway sent, if any."""
        sender = asyncio.create_task(self._send_messages(socket))
        request = self._request
        try:
            async for frame in socket:
                if frame.type is not aiohttp.WSMsgType.TEXT:
                    break
                check_json_depth(frame.data)
                match _decoder.decode(frame.data):
                    case WaitingMessage() as message:
                        self.waiting_message = message
                        request.state = RequestState.GRANTED if request.lease else RequestState.WAITING
                    case GrantedMessage() as message:
                        self.granted_message, request.lease, request.state = message, self._lease, RequestState.GRANTED
                        self._handle_grant()
                    case PreemptionMessage(preemptor):
                        self._lease.preemptor = preemptor
                    case ResumedMessage():
                        self._end_resume_request()
                    case ErrorMessage(class_name, text):
                        error_classes = {error_class.__name__: error_class for error_class in Error.__subclasses__()}
                        return error_classes.get(class_name, Error)(text)
                _notify_request(request)
            return None
        finally:
            self._outgoing_messages.put_nowait(None)
            await sender

    def _handle_grant(self) -> None:
        if not self._is_reserved and not self._lease.has_run_slot:  # it was released on an earlier socket
            self._outgoing_messages.put_nowait(ReleaseRunSlotMessage())
        self._is_reserved = True

    async def _send_messages(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(ConnectionError):
            while message := await self._outgoing_messages.get():
                await socket.send_str(msgspec.json.encode(message).decode())
        await socket.close()

    def _fetch_handshake_error(self, cause: aiohttp.WSServerHandshakeError) -> Error:
        """Repeat the request over plain HTTP to get the gateway's message, since `cause` has no response body."""
        try:
            self._address.send_request("GET", RESERVE_PATH, timeout_s=CONNECT_TIMEOUT_S).close()
        except Error as error:
            return error
        return self._address.build_unreachable_error(cause)

    def _end_resume_request(self) -> None:
        if resume_request := self._resume_request:
            resume_request.state = RequestState.ENDED
            _notify_request(resume_request)

    def _end_request(self, error: Error) -> None:
        """Fail a waiting request. A holder gets no error, and continues to run."""
        _open_connections.discard(self)
        request = self._request
        self._lease.preemptor, self._lease.state = None, LeaseState.ENDED
        if request.state is not RequestState.GRANTED:
            request.error = error
        request.state = RequestState.ENDED
        self._closed.set()
        self._end_resume_request()
        _notify_request(request)


def _notify_request[R: (Request, ResumeRequest)](request: R) -> None:
    if on_update := request.on_update:
        on_update(request)


@functools.cache
def _get_background_loop() -> asyncio.AbstractEventLoop:
    """Return the loop that serves all connections. It has its own thread, since a holder may be busy for hours."""
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="hotseat-reservations", daemon=True).start()
    return loop


def _reset_after_fork() -> None:
    # A data loader's workers would keep the connection, and so the reservation, alive after its holder was killed.
    _get_background_loop.cache_clear()
    for connection in _open_connections:
        connection.close_after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
