"""The messages between a server and its peers.

Each peer has two connections. ZeroMQ carries the per-batch traffic. The *door*, a Unix packet
socket, carries what ZeroMQ cannot: descriptors, and messages that must arrive before the news
of their sender's exit.

The door opens with a greeting whose form never changes: `gensocket <version> <token>`. The token
is the peer's ZeroMQ identity, so a message meant for an earlier server is ignored. A server with no
room for a peer says `refused <why>` in the token's place.
"""

from typing import Any

import msgspec

from gensocket._memory.block import Region
from gensocket._schedule.members import Ending, Position, Resume, Terms
from gensocket._schedule.window import Mark, Traits
from gensocket._source.order import Lineage

VERSION = 2


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pass


# To the server, over ZeroMQ


class Attach(_Message, frozen=True):
    label: str
    terms: Terms
    rank: int


class Release(_Message, frozen=True):
    """All before `mark` has been read. If `waiting`, the trainer has nothing left to read."""

    number: int
    mark: Mark
    waiting: bool
    thread: int = 0
    """Tells which trainers are read by one thread, and so cannot wait for each other."""


class Peek(_Message, frozen=True):
    samples: int


class Query(_Message, frozen=True):
    pass


# To the server, through the door


class Ask(_Message, frozen=True):
    """Start pass `number`. Messages about a pass carry its number, so stale ones are known."""

    number: int
    resume: Resume | None
    thread: int = 0


class Saved(_Message, frozen=True):
    """Part of an encoded `Resume` that may be too long for one packet. The next `Ask` takes it."""

    part: bytes


class Stop(_Message, frozen=True):
    position: Position | None
    finished: bool
    borrowed: Mark | None


class Fetch(_Message, frozen=True):
    """Send a block's descriptor, or that of an up-to-date host copy of it."""

    block: int
    host_copy: bool


# From the server, over ZeroMQ


class Attached(_Message, frozen=True):
    pass


class Description(_Message, frozen=True):
    traits: Traits
    size: int | None
    batches: int | None
    batch_size: int | None
    identity: str
    """The same for two runs whose samples come in the same order."""
    run: str
    info: dict[str, Any]
    """Has `fields` once a batch has been made."""
    whole: bool = False
    """With `fields`: whether the ranks of a job take whole batches in turn."""


class Started(_Message, frozen=True):
    number: int
    position: Position
    until: Mark | None
    resumed: bool
    partial: bool


class Record(msgspec.Struct, array_like=True, frozen=True):
    """A batch in a slot, or with no slot the end of an epoch."""

    mark: Mark
    last: bool
    start: int
    """Samples before it in its epoch."""
    count: int = 0
    slot: int | None = None
    regions: tuple[Region, ...] = ()
    skeleton: tuple[int, int] = (0, 0)
    """Where the batch's structure is in the first region."""
    uncuttable: str = ""
    """Why it cannot be cut, if it cannot. The server says, so that all ranks decide alike."""
    samples: bytes = b""
    """For an own-pace pass over a shuffled source: its indices, as int64."""
    epoch: int = 0
    """With `samples`: the source's epoch that it was made in."""
    order: int = 0
    """From a sequential source that seeks: a digest of its epoch's indices, up to its own."""


class Ready(_Message, frozen=True):
    number: int
    records: list[Record]
    lineages: dict[int, Lineage]
    """For each epoch that this is the pass's first news of."""


class Warn(_Message, frozen=True):
    text: str


class Peeked(_Message, frozen=True):
    """A copy of the newest samples is ready, and the next `Fetch` gets its descriptor."""

    parts: list[tuple[int, int, int]]
    """For each batch in it: its bytes, where its structure starts among them, and its samples."""
    info: dict[str, Any]


class Report(_Message, frozen=True):
    status: dict[str, Any]


# From the server, through the door


class Handover(_Message, frozen=True):
    """Comes with the descriptor."""

    block: int
    size: int


class Farewell(_Message, frozen=True):
    """The last word. A door that closes without it means that the server died."""

    ending: Ending
    text: str


Request = Attach | Release | Peek | Query
DoorRequest = Ask | Saved | Stop | Fetch
Reply = Attached | Description | Started | Ready | Warn | Peeked | Report
DoorReply = Handover | Farewell

encode = msgspec.msgpack.encode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_door_request = msgspec.msgpack.Decoder(DoorRequest).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
decode_door_reply = msgspec.msgpack.Decoder(DoorReply).decode
