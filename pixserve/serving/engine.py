"""What the gateway needs of an engine, which is whatever runs the workers: TorchServe or Ray."""

from __future__ import annotations

import asyncio
import enum
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp

from ..handlers.errors import ModelUnavailable
from ..handlers.wire.channel import Invitation
from ..handlers.wire.forms import Part
from .shipment import Shipment

WORKER_DIED = (
    "The worker ended while it held this request, and is being restarted. Try again. If the same "
    "request ends it again, see the log: memory may have run out."
)
PIECE_BYTES = 2**20
LARGE_BYTES = 2**22
"""Copying more than this on the event loop would delay other requests."""

Body = bytes | memoryview


async def joined(pieces: list[bytes]) -> bytes:
    """Joining lets go of the interpreter's lock, so a large body is joined in another thread."""
    is_large = sum(map(len, pieces)) > LARGE_BYTES
    return await asyncio.to_thread(b"".join, pieces) if is_large else b"".join(pieces)


async def read_exactly(reader: asyncio.StreamReader, size: int) -> bytes:
    sizes = (min(PIECE_BYTES, size - start) for start in range(0, size, PIECE_BYTES))
    return await joined([await reader.readexactly(each) for each in sizes])


class State(enum.IntEnum):
    """From best to worst. The names are what /ping shows."""

    Healthy = 0
    Loading = 1
    Restarting = 2
    Unhealthy = 3
    Stopping = 4


class Condition(enum.StrEnum):
    """What /ping, /ui/signatures and the metrics say of each model."""

    READY = "ready"
    NOT_LOADED = "not loaded"
    LOADING = "loading"
    BROKEN = "broken"


@dataclass(frozen=True)
class Message:
    """A request on its way from the gateway to a worker."""

    id: str
    parts: list[Part]
    headers: dict[str, str]
    arrived: float
    """A time on the clock of `time.monotonic`."""

    @property
    def size(self) -> int:
        return sum(len(part.content) for part in self.parts)


@dataclass
class Answer:
    """A reply on its way to the client."""

    status: int
    headers: dict[str, str]
    body: Body = b""
    account: dict[str, Any] | None = None
    """What the request took, if a worker of ours answered it."""
    rest: AsyncIterator[Body] | None = None
    """The further parts of a body that the worker streams."""
    is_paced: bool = False
    """Whether `rest` can wait for the client, as a file can. A worker's stream cannot."""


class Deployment(ABC):
    """One version of one model, with its workers. Its engine keeps these attributes current."""

    def __init__(self, shipment: Shipment) -> None:
        self.shipment, self.name = shipment, shipment.name
        self.state = State.Loading
        self.cause = f"The model {self.name} has not answered its warm-up image yet."
        """Why it is not healthy."""
        self.accepts = False
        """Whether a request can expect an answer. It can while a worker restarts."""
        self.pids: list[int] = []
        """Its workers that are ready."""
        self.further_inputs: dict[str, Any] = {}
        """A schema of each input that the model takes beside the photo, once it has started."""
        self.gives: str | None = None
        """The `Kind` of its answer. It is not known for an archive with a handler of its own."""
        self.takes_clips = False
        """Whether it turns a picture into a picture, and so can take a clip."""
        self.interface: dict[str, Any] = {}
        """What its callers rely on. It is empty for an archive with a handler of its own."""
        self.has_been_ready = False
        """Whether it has started, so that the four attributes above are known."""
        self.batch_size, self.max_queue = 1, shipment.settings.max_queue
        self.calls: set[asyncio.Task[Answer]] = set()
        """The requests that the engine holds."""
        self.streams = set[str]()
        """The ids of those whose replies a worker has begun and not finished."""
        self.direct_pids: set[int] = set()
        """Its workers that take requests over a channel, or did until they died."""
        self.demand = 0
        """How many requests wait for it or are with its workers. Its queue keeps this current."""
        self.used_at = time.monotonic()
        self.on_demand: Callable[[], object] = lambda: None
        """Its queue calls this while there is any."""
        self.on_change: Callable[[], object] = lambda: None
        """The engine calls this, from any thread, once it has changed the attributes above."""

    @property
    def condition(self) -> Condition:
        known = {State.Healthy: Condition.READY, State.Unhealthy: Condition.BROKEN}
        return known.get(self.state, Condition.LOADING)

    @property
    def is_busy(self) -> bool:
        return bool(self.demand or self.streams)

    @property
    def slots(self) -> int:
        """How many requests its workers can compute at once."""
        return len(self.pids) * self.batch_size

    @property
    def engine_slots(self) -> int:
        """How many the engine may hold, for workers without a channel. The rest wait."""
        without = len({*self.pids} - self.direct_pids)
        return without * self.batch_size if self.direct_pids else self.slots

    def count_request(self, waited: float) -> None:  # noqa: B027
        """Tells the engine's own metrics of a request that goes over a channel."""

    def count_reply(self, seconds: float) -> None:  # noqa: B027
        """Tells them how long its worker had it."""

    def learn(self, facts: dict[str, Any]) -> None:
        """Takes what one of its workers says of the model."""
        self.further_inputs, self.takes_clips = facts["further_inputs"], facts["takes_clips"]
        self.gives, self.interface = facts["gives"], facts.get("interface", {})

    @abstractmethod
    async def answer(self, message: Message) -> Answer:
        """Raises a `PixserveError` if no worker answered."""

    @abstractmethod
    def has_started(self, is_replacement: bool) -> bool:
        """Whether its workers are ready. Raises `ModelUnavailable` if they never will be."""


class Standby(Deployment):
    """Has a model's queue while the model is not loaded. Requests wait there for its workers."""

    def __init__(self, shipment: Shipment) -> None:
        super().__init__(shipment)
        self.is_loading, self._slots = False, 0

    @classmethod
    def after(cls, last: Deployment, failure: str | None) -> Standby:
        self = cls(last.shipment)
        self.further_inputs, self.takes_clips = last.further_inputs, last.takes_clips
        self.gives, self.interface, self.has_been_ready = last.gives, last.interface, True
        self.batch_size, self.max_queue, self._slots = last.batch_size, last.max_queue, last.slots
        self.state = State.Unhealthy if failure else State.Healthy
        self.cause, self.accepts = failure or "", not failure
        return self

    @property
    def condition(self) -> Condition:
        if self.state is not State.Healthy:
            return super().condition
        return Condition.LOADING if self.is_loading or self.demand else Condition.NOT_LOADED

    @property
    def slots(self) -> int:
        """Jobs are started for the workers that there will be."""
        return self._slots

    @property
    def engine_slots(self) -> int:
        return 0

    async def answer(self, message: Message) -> Answer:
        raise ModelUnavailable(self.cause)

    def has_started(self, is_replacement: bool) -> bool:
        return self.has_been_ready


OpenChannels = Callable[[str | None], Invitation]
"""Takes the address at which workers on other machines reach this one, if there are any. An engine
is given this, calls it once, and passes what it returns to its workers."""


class Engine(ABC):
    """Its methods block, and are called from any thread but the gateway's."""

    pid: int
    """The process that the workers descend from."""
    is_local = True
    """Whether the workers run on this machine."""
    on_outside_call: Callable[[str, dict[str, Any]], None] = staticmethod(lambda *_: None)
    """Gets the model's name and the account of a request that came to the engine's own port."""

    @abstractmethod
    def deploy(self, shipment: Shipment) -> Deployment:
        """Starts a model's workers, and returns without waiting for them."""

    @abstractmethod
    def retire(self, deployment: Deployment) -> None:
        """Ends the workers of one that holds no request of the gateway's. Its files stay."""

    @abstractmethod
    def check(self) -> None:
        """Raises `ServerError` if the engine has ended or is lost."""

    def guard(self, token: str) -> dict[int, ASGIApp]:
        """Makes the engine's own ports need this token, in place of any earlier one.

        Returns what to serve on further ports, which is the same at every call.
        """
        return {}

    def refresh(self) -> None:  # noqa: B027
        """Brings the deployments' attributes up to date, if the engine follows them by polling."""

    def promote(self, deployment: Deployment) -> None:  # noqa: B027
        """Sends requests to the engine's own ports to this version from now on."""

    def drain(self) -> None:  # noqa: B027
        """Refuses new requests to the engine's own ports."""

    def is_busy(self) -> bool:
        """Whether such requests are still being answered."""
        return False

    def metrics(self) -> bytes:
        """The engine's own metrics, in Prometheus's text format."""
        return b""

    def leave(self) -> None:  # noqa: B027
        """Removes what would otherwise stay once this process and its children have ended."""
