"""The messages between a server and its peers.

Each peer has two connections. ZeroMQ carries the server's announcements. The *door*, a Unix packet
socket, carries descriptors, and all that a trainer says about its passes, which must arrive in
order and before the news of its exit.

The door opens with a greeting whose form never changes: `gensocket <version> <token>`. The token
is the peer's ZeroMQ identity, so a message meant for an earlier server is ignored. A server with no
room for a peer says `refused <why>` in the token's place.
"""

from typing import Any

import msgspec

from gensocket._memory.block import Region
from gensocket._schedule.jobs import Ending, ReadOptions
from gensocket._schedule.position import BatchId, Had, SourceSpec
from gensocket._source.learner import LearnerSpec
from gensocket._source.order import Cuts

VERSION = 3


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


# To the server, through the door


class Ask(_Message, frozen=True):
    """Start pass `number`. Messages about a pass carry its number, so stale ones are known."""

    number: int
    position: bytes
    """The end of an encoded `Position`, whose start came in any `Part`s before."""
    exact: bool
    passes: int
    thread: int = 0


class Release(_Message, frozen=True):
    """All before `batch` has been read. If `waiting`, the trainer has nothing left to read."""

    number: int
    batch: BatchId
    waiting: bool
    thread: int = 0
    """Tells which trainers are read by one thread, and so cannot wait for each other."""


class Part(_Message, frozen=True):
    """Some of a position, or of a list of samples, that is too long for one packet."""

    data: bytes


class Stop(_Message, frozen=True):
    """The pass is over at `reached`, and the next will begin at `then`."""

    reached: BatchId
    then: BatchId
    finished: bool
    borrowed: BatchId | None


class Fetch(_Message, frozen=True):
    """Send a block's descriptor, or that of an up-to-date host copy of it."""

    block: int
    host_copy: bool


class Renew(_Message, frozen=True):
    """Make a record's samples again, for this trainer alone, after all that it has published."""

    batch: BatchId
    publisher: int
    samples: bytes
    """Their end. The start came in any `Part`s before."""


class Publish(_Message, frozen=True):
    """New weights lie in one of the trainer's slots. Comes with a descriptor for each region."""

    publisher: int
    version: int
    staleness: int
    slot: int
    regions: tuple[Region, ...]
    sizes: list[int]
    skeleton: tuple[int, int]


# From the server, over ZeroMQ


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


class Warn(_Message, frozen=True):
    text: str


class Peeked(_Message, frozen=True):
    """A copy of the newest samples is ready, and the next `Fetch` gets its descriptor."""

    parts: list[tuple[int, int, int]]
    """For each batch in it: its bytes, where its structure starts among them, and its samples."""
    info: dict[str, Any]
    has_first: bool
    """Whether the last part is from the stream's first batch."""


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


Request = Attach | Peek | Query | Remake | Uncut
DoorRequest = Ask | Release | Part | Stop | Fetch | Publish | Renew
Reply = Attached | Answer | StreamInfo | Started | Ready | Warn | Peeked | Report
DoorReply = Handover | Farewell

encode = msgspec.msgpack.encode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_door_request = msgspec.msgpack.Decoder(DoorRequest).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
decode_door_reply = msgspec.msgpack.Decoder(DoorReply).decode
