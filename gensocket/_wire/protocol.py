"""The messages between a server and its peers.

Each peer has two connections. ZeroMQ carries messages of any length. The *door*, a Unix packet
socket, carries descriptors and short messages, which pass no thread on their way, and arrive before
the news of their sender's exit. It also gives the order. The server announces there each reply that
it has left to ZeroMQ, and reads the doors before it acts on a request that came by ZeroMQ.

The door opens with a greeting whose form never changes: `gensocket <version> <token>`. The token
is the peer's ZeroMQ identity, so a message meant for an earlier server is ignored. A server with no
room for a peer says `refused <why>` in the token's place.
"""

from typing import Any

import msgspec

from gensocket._memory.block import Region
from gensocket._schedule.jobs import Ending, ReadOptions
from gensocket._schedule.position import BatchId, Had, Position, SourceSpec
from gensocket._source.learner import LearnerSpec
from gensocket._source.order import Cuts

VERSION = 3
PACKET = 2**17
"""The most bytes in a message through the door."""


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


# To the server, over ZeroMQ


class Attach(_Message, frozen=True):
    label: str
    options: ReadOptions
    rank: int


class Peek(_Message, frozen=True):
    samples: int


class Query(_Message, frozen=True):
    pass


class Remake(_Message, frozen=True):
    """Make the first batch again, to tell a source that has changed from one that is random."""


class Uncut(_Message, frozen=True):
    """Which samples the pass of a state from before version 3 lacks, if its order had cuts."""

    batch: BatchId
    until: BatchId
    cuts: Cuts


class Ask(_Message, frozen=True):
    """Start pass `number`. Messages about a pass carry its number, so stale ones are known."""

    number: int
    position: Position
    exact: bool
    passes: int
    thread: int = 0


class Renew(_Message, frozen=True):
    """Make a record's samples again, for this trainer alone, after all that it has published."""

    batch: BatchId
    publisher: int
    samples: bytes


# To the server, through the door


class Release(_Message, frozen=True):
    """All before `batch` has been read. If `waiting`, the trainer has nothing left to read."""

    number: int
    batch: BatchId
    waiting: bool
    thread: int = 0
    """Tells which trainers are read by one thread, and so cannot wait for each other."""


class Stop(_Message, frozen=True):
    """The pass is over at `reached`, and the next will begin at `then`."""

    number: int
    reached: BatchId
    then: BatchId
    finished: bool
    borrowed: BatchId | None


class Fetch(_Message, frozen=True):
    """Send a block's descriptor, or that of an up-to-date host copy of it."""

    block: int
    host_copy: bool


class Publish(_Message, frozen=True):
    """New weights lie in one of the trainer's slots. Comes with a descriptor for each region."""

    publisher: int
    version: int
    staleness: int
    slot: int
    regions: tuple[Region, ...]
    sizes: list[int]
    skeleton: tuple[int, int]


# From the server


class Attached(_Message, frozen=True):
    pass


class Answer(_Message, frozen=True):
    """To `Remake`, `Uncut` or `Renew`."""

    value: "int | Had | Record | None"


class StreamInfo(_Message, frozen=True):
    spec: SourceSpec
    size: int | None
    batches: int | None
    batch_size: int | None
    identity: str
    """The same for two runs whose samples come in the same order."""
    run: str
    info: dict[str, Any]
    """Has `fields` once a batch has been made."""
    first: int | None = None
    """The checksum of the first batch, if the source seeks and that has been made."""
    whole: bool = False
    """With `fields`: whether the ranks of a job take whole batches in turn."""
    learner: LearnerSpec | None = None


class Started(_Message, frozen=True):
    """Each `Ready` from here on belongs to pass `number`."""

    number: int
    moved_to: BatchId | None
    is_drawn: bool


class Record(msgspec.Struct, array_like=True, frozen=True):
    """A batch in a slot, or with no slot the end of an epoch."""

    id: BatchId
    last: bool
    before: int
    checksum: int
    """Of the epoch's batches, without and with it."""
    start: int
    """Samples before it in its epoch."""
    count: int = 0
    slot: int | None = None
    regions: tuple[Region, ...] = ()
    skeleton: tuple[int, int] = (0, 0)
    """Where the batch's structure is in the first region."""
    uncuttable: str = ""
    """Why it cannot be cut, if it cannot. The server says, so that all ranks decide alike."""
    versions: dict[int, int] | None = None
    """If the source has a learner: by publisher, the oldest weights that made a sample."""
    samples: bytes = b""
    """If the source draws: its indices, as int64."""


class Ready(_Message, frozen=True):
    records: list[Record]
    is_alone: bool
    """There is no other group, so nothing is made twice if releases come late."""


class Warn(_Message, frozen=True):
    text: str


class Peeked(_Message, frozen=True):
    """Their slots stay as they are until the peer leaves."""

    records: list[Record]
    """Newest first."""
    first: Record | None
    """The stream's first batch, if it has a learner."""
    info: dict[str, Any]


class Report(_Message, frozen=True):
    status: dict[str, Any]


class Long(_Message, frozen=True):
    """The next reply comes over ZeroMQ, under this number."""

    number: int


class Handover(_Message, frozen=True):
    """Comes with the descriptor."""

    block: int
    size: int


class Farewell(_Message, frozen=True):
    """The last word. A door that closes without it means that the server died."""

    ending: Ending
    text: str


Question = Remake | Uncut | Renew
"""Only the producer's thread can answer these."""
Request = Attach | Peek | Query | Ask | Question
DoorRequest = Release | Stop | Fetch | Publish
Reply = Attached | Answer | StreamInfo | Started | Ready | Warn | Peeked | Report

encode = msgspec.msgpack.encode
decode_request = msgspec.msgpack.Decoder(Request | DoorRequest).decode
decode_reply = msgspec.msgpack.Decoder(Reply | Long | Handover | Farewell).decode
