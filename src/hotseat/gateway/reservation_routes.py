"""The server side of the reservation protocol. A reservation lasts as long as the WebSocket that requested it."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import WSMsgType, web

from hotseat.client.protocol import (
    MAX_MESSAGE_BYTES,
    RECONNECT_INTERVAL_S,
    RESERVE_PATH,
    ErrorMessage,
    GrantedMessage,
    JoinMessage,
    PreemptionMessage,
    ReleaseRunSlotMessage,
    ReserveMessage,
    ResumedMessage,
    ServerMessage,
    WaitingMessage,
    YieldMessage,
)
from hotseat.core import (
    UNKNOWN_CAPACITY,
    WHOLE_DEVICE,
    Action,
    Event,
    RequestState,
    ShutdownRequested,
    get_request_status,
)
from hotseat.errors import Closed, Error
from hotseat.gateway.errors import HttpError
from hotseat.gateway.reservation import GatewayReservation
from hotseat.gateway.state import Gateway
from hotseat.json_depth import check_json_depth

FIRST_MESSAGE_TIMEOUT_S = 30
WAIT_REASON_INTERVAL_S = 1
# Pings keep a proxy from closing the connection, and let TCP detect a lost host. No pong is required, because a
# holder that is stopped in a debugger still has its memory.
PING_INTERVAL_S = 20
# After a start, new reservations wait this long, so that the holders from before a restart get their memory first.
RENEWAL_PERIOD_S = 5 * RECONNECT_INTERVAL_S


def add_routes(app: web.Application, gateway: Gateway) -> None:
    handler = _ReservationHandler(gateway)
    gateway.driver.add_listener(handler.release_on_shutdown)
    app.on_startup.append(handler.start_renewal_period)
    app.router.add_get(RESERVE_PATH, handler.handle_connection)


class _ReservationHandler:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._reservations: dict[GatewayReservation, None] = {}  # an ordered set, oldest first
        self._renewal_ends_at_s = 0.0

    async def start_renewal_period(self, _: web.Application) -> None:
        self._renewal_ends_at_s = time.monotonic() + RENEWAL_PERIOD_S

    async def handle_connection(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False)
        if not socket.can_prepare(request):
            raise HttpError(426, "A reservation requires a WebSocket. Configure proxies to pass upgrades.", "upgrade")
        await socket.prepare(request)
        try:
            frame = await socket.receive(FIRST_MESSAGE_TIMEOUT_S)
            if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                check_json_depth(frame.data)
                message = msgspec.json.decode(frame.data, type=ReserveMessage | JoinMessage)
                if isinstance(message, JoinMessage):
                    await self._join_reservation(message, socket)
                else:
                    await self._hold_reservation(message, socket, request.remote or "")
        except Error as error:
            await _close_with_error(socket, error)
        except (ValueError, msgspec.DecodeError) as error:
            await _close_with_error(socket, Error(f"The gateway received an invalid message: {error}"))
        except TimeoutError:
            remedy = f'Send a "reserve" message within {FIRST_MESSAGE_TIMEOUT_S} s of connecting.'
            await _close_with_error(socket, Error(remedy))
        return socket

    def release_on_shutdown(self, event: Event, _: Sequence[Action]) -> None:
        # A shutdown waits for leases so that their models keep running. A reservation has no model, and may last days.
        if type(event) is ShutdownRequested:
            for reservation in list(self._reservations):
                reservation.release(Closed("The gateway is shutting down."))

    async def _join_reservation(self, message: JoinMessage, socket: web.WebSocketResponse) -> None:
        if not (reservation := self._find_oldest_reservation(message.owner)):
            raise Closed("That owner holds no reservation on this gateway.")
        await _ReservationSession(self._gateway, socket, reservation).run_until_closed()

    async def _hold_reservation(
        self, message: ReserveMessage, socket: web.WebSocketResponse, client_address: str
    ) -> None:
        if not message.is_renewal and (delay_s := self._renewal_ends_at_s - time.monotonic()) > 0:
            await asyncio.sleep(delay_s)
        # Pausing a command's own reservation is useless while that of its `hotseat run` still blocks the preemptor.
        oldest = self._find_oldest_reservation(message.owner)
        enclosing = [oldest] if oldest and not oldest.request.spec.can_offload_memory else []
        reservation = GatewayReservation(self._gateway, message, client_address)
        self._reservations[reservation] = None
        try:
            await _ReservationSession(self._gateway, socket, reservation, enclosing).run_until_closed()
        finally:
            del self._reservations[reservation]
            reservation.release(Closed("The reservation has ended."))

    def _find_oldest_reservation(self, owner: str) -> GatewayReservation | None:
        return next((entry for entry in self._reservations if entry.request.spec.owner == owner), None)


class _ReservationSession:
    """One connection to a reservation: that of its holder, or of a process that yields on the holder's behalf."""

    def __init__(
        self,
        gateway: Gateway,
        socket: web.WebSocketResponse,
        reservation: GatewayReservation,
        enclosing: Sequence[GatewayReservation] = (),
    ) -> None:
        """The `enclosing` reservations pause with `reservation` if they are preempted too."""
        self._gateway, self._socket, self._reservation = gateway, socket, reservation
        self._reservations = (reservation, *enclosing)
        self._changed = asyncio.Event()
        self._pending_yield_count = 0  # `YieldMessage`s that have not had their `ResumedMessage`

    @property
    def _is_paused(self) -> bool:
        return any(reservation.is_paused for reservation in self._reservations)

    @property
    def _devices(self) -> tuple[str, ...]:
        lease = self._reservation.request.lease
        return tuple(device.name for replica in lease.replicas for device in replica.placement) if lease else ()

    async def run_until_closed(self) -> None:
        for reservation in self._reservations:
            reservation.subscribers.add(self._changed)
        sender_task = asyncio.create_task(self._send_updates())
        try:
            async for frame in self._socket:
                if frame.type is WSMsgType.ERROR:
                    return
                check_json_depth(frame.data)
                message = msgspec.json.decode(frame.data, type=YieldMessage | ReleaseRunSlotMessage)
                if isinstance(message, ReleaseRunSlotMessage):
                    self._reservation.release_run_slot()
                    continue
                self._pending_yield_count += 1
                # Outermost first: an owner that waits for its paused nested reservation is not preemptible.
                for reservation in reversed(self._reservations):
                    reservation.yield_if_preempted()
        finally:
            sender_task.cancel()
            for reservation in self._reservations:
                reservation.subscribers.discard(self._changed)

    async def _send_updates(self) -> None:
        last_sent: dict[type[ServerMessage], ServerMessage] = {PreemptionMessage: PreemptionMessage(None)}
        while not (error := self._reservation.error):
            self._changed.clear()
            is_granted = GrantedMessage in last_sent
            occupant = await self._describe_occupant() if self._pending_yield_count or not is_granted else ""
            resumed_count = 0 if self._is_paused or occupant else self._pending_yield_count
            self._pending_yield_count -= resumed_count
            is_withheld = occupant and not is_granted
            for message in [WaitingMessage(1, occupant)] if is_withheld else self._build_state_messages():
                if last_sent.get(type(message)) != message:
                    last_sent[type(message)] = message
                    await _send_message(self._socket, message)
            for _ in range(resumed_count):
                await _send_message(self._socket, ResumedMessage())
            is_waiting = occupant or self._reservation.request.state is RequestState.WAITING
            try:
                async with asyncio.timeout(WAIT_REASON_INTERVAL_S if is_waiting else PING_INTERVAL_S):
                    await self._changed.wait()
            except TimeoutError:
                with suppress(ConnectionError):
                    await self._socket.ping()
        await _close_with_error(self._socket, error)

    async def _describe_occupant(self) -> str:
        """The core counts the memory of a server that could not be stopped as free, so a grant or resume must wait."""
        devices = () if self._is_paused else self._devices
        return await self._gateway.backend.describe_occupant(devices) if devices else ""

    def _build_state_messages(self) -> list[ServerMessage]:
        request = self._reservation.request
        if not request.lease:
            status = self._gateway.driver.query(partial(get_request_status, request=request))
            return [WaitingMessage(status.place, status.reason)] if status else []
        devices = self._devices
        preemptor = next((reservation.preemptor for reservation in self._reservations if reservation.preemptor), None)
        environment = self._gateway.backend.get_device_environment(devices)
        sizes = (replica.allocation.get_amount(devices[0]) for replica in request.lease.replicas)
        size_bytes = sum(sizes) if request.spec.memory_bytes == WHOLE_DEVICE else 0
        whole_device_bytes = size_bytes if size_bytes < UNKNOWN_CAPACITY // 2 else 0
        # Preemption comes first, so that the first `give_way` of a process that has just joined already sees it.
        return [PreemptionMessage(preemptor), GrantedMessage(devices, environment, whole_device_bytes)]


async def _send_message(socket: web.WebSocketResponse, message: ServerMessage) -> None:
    with suppress(ConnectionError):  # the receive loop detects it too
        await socket.send_str(msgspec.json.encode(message).decode())


async def _close_with_error(socket: web.WebSocketResponse, error: Error) -> None:
    await _send_message(socket, ErrorMessage(type(error).__name__, str(error)))
    await socket.close()
