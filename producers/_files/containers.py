"""Opening a sound or a video with PyAV."""

from typing import Any

from gensocket.kit import require


def open_container(path: str, **options: Any) -> Any:
    """Its tags need not be UTF-8, which PyAV before 19 has to be told."""
    av = require("av", "video")
    if int(av.__version__.partition(".")[0]) < 19:
        options["metadata_errors"] = "ignore"
    return av.open(path, **options)
