"""What a producer or a stage is built from. The built-in ones use nothing else."""

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._base.extras import require
from gensocket._base.seeds import derive_seed

__all__ = ["UsageError", "checks", "derive_seed", "require"]
