"""What a producer or a stage is built from. The built-in ones use nothing else."""

from gensocket._base import checks as _checks
from gensocket._base.careful_fork import fork_worker
from gensocket._base.errors import UsageError, require
from gensocket._base.seeds import derive_seed
from gensocket._base.waits import result as wait
from gensocket._batch.compare import check_sendable, distances
from gensocket._batch.kinds import kind_of
from gensocket._batch.kinds import restore as restore_kind
from gensocket._batch.samples import Samples, Unjoinable
from gensocket._batch.splitter import Splitter
from gensocket._batch.tree import bytes_of, check_nesting, copy_batch, leaves, map_leaves
from gensocket._memory.recycle import Recycler
from gensocket._memory.shm import available_bytes
from gensocket._source.adapters import as_producer, check_whole
from gensocket._source.chain import chain
from gensocket._source.describe import Description, describe
from gensocket._source.epochs import set_epoch
from gensocket._source.generators import OwnGenerators
from gensocket._source.iterators import opened, read_ahead, tee
from gensocket._source.learner import Learner, learners
from gensocket._source.order import epoch_batches, epoch_requests, epoch_size
from gensocket._source.stage import Stage, splitter_for, stated_batch_size
from gensocket._source.workers import Workers, collate

__all__ = [
    "Description",
    "Learner",
    "OwnGenerators",
    "Recycler",
    "Samples",
    "Splitter",
    "Stage",
    "Unjoinable",
    "UsageError",
    "Workers",
    "as_producer",
    "available_bytes",
    "bytes_of",
    "chain",
    "check_nesting",
    "check_sendable",
    "check_whole",
    "checks",
    "collate",
    "copy_batch",
    "derive_seed",
    "describe",
    "distances",
    "epoch_batches",
    "epoch_requests",
    "epoch_size",
    "fork_worker",
    "kind_of",
    "learners",
    "leaves",
    "map_leaves",
    "opened",
    "read_ahead",
    "require",
    "restore_kind",
    "set_epoch",
    "splitter_for",
    "stated_batch_size",
    "tee",
    "wait",
]


class checks:
    """Each takes an option's name and value, and returns the value or raises `UsageError`."""

    flag = staticmethod(_checks.flag)
    function = staticmethod(_checks.function)
    location = staticmethod(_checks.location)
    names = staticmethod(_checks.names)
    number = staticmethod(_checks.number)
    one_of = staticmethod(_checks.one_of)
    whole = staticmethod(_checks.whole)
