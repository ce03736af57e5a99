"""`python -m gensocket.status`: the running streams, their trainers, and who waits for whom."""

import argparse
import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gensocket._base import startup
from gensocket._base.checks import one_line, printable
from gensocket._base.errors import GensocketError
from gensocket._cli.terminal import headline, table
from gensocket._share.seats import shared_loaders, summary
from gensocket._wire import protocol
from gensocket._wire.address import is_live, live_streams, stream_dir
from gensocket._wire.connection import Connection

__all__ = ["shared_loaders", "streams"]

_JSON_VERSION = 1
_TIMEOUT = 5.0
_GPU_TIMES = (
    "  A kernel's time counts for whoever next waits for the GPU, often the server. "
    "To charge its own stage, serve with CUDA_LAUNCH_BLOCKING=1."
)
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def streams() -> list[dict[str, Any]]:
    """The status of each running stream, as `--json` prints it."""
    with ThreadPoolExecutor(16) as pool:
        return [status for status in pool.map(_ask, live_streams()) if status is not None]


def _ask(name: str) -> dict[str, Any] | None:
    try:
        with contextlib.closing(Connection(name, timeout=0)) as connection:
            return connection.request(protocol.Query(), protocol.Report, _TIMEOUT).status
    except GensocketError as error:
        return (
            {"name": name, "state": "unreachable", "error": str(error)} if is_live(name) else None
        )


def _render(status: dict[str, Any]) -> str:
    if status["state"] == "unreachable":
        return one_line(f"{status['name']}: {status['error']}")
    memory = ", ".join(
        f"{size / 2**20:,.1f} MiB {where}" for where, size in status["memory_bytes"].items() if size
    )
    lines = [f"{status['name']} (pid {status['pid']}): {headline(status)}"]
    if status["device"]:
        lines.append(
            f"  {status['device']}, {status['transport']}, epoch {status['epoch']}, "
            f"{status['slots']} slots, {memory}"
        )
    keys = ["state", "on_lag", "transport", "passes"]
    rows = [["trainer", "job", *keys, "samples/s", "lag"]]
    for trainer in status["trainers"]:
        job = f"{trainer['job']} rank {trainer['rank']}" if trainer["job"] else "-"
        rate = f"{trainer['samples_per_second']:,.1f}"
        rows.append([trainer["name"], job, *(trainer[key] for key in keys), rate, trainer["lag"]])
    if status["trainers"]:
        lines.append(table(rows, indent="  "))
    if status["time"]:
        lines += _time(status["time"], status["transport"] == "cuda-ipc")
    for cache in status["caches"]:
        share = cache["hits"] / (cache["hits"] + cache["misses"] or 1)
        counts = f"{cache['hits']:,} hits, {cache['misses']:,} misses ({share:.0%} hits)"
        lines.append(f"  cache{_of(cache)}: {counts}")
    for replay in status["replays"]:
        lines.append(f"  replay{_of(replay)}: each sample served {replay['reuse']:,.1f} times")
    for select in status["selections"]:
        lines.append(f"  select{_of(select)}: keeps {select['share_kept']:.1%} of its samples")
    if status["publishers"]:
        keys = ["id", "version", "staleness"]
        rows = [[one["name"], *(one[key] for key in keys)] for one in status["publishers"]]
        lines.append(table([["publisher", *keys], *rows], indent="  "))
    if status["cluster"]:
        lines += _cluster(status["cluster"])
    return "\n".join(lines)


def _time(shares: dict[str, Any], on_gpu: bool) -> list[str]:
    kinds = ["working", "waiting", "background"]
    rows: list[list[str | None]] = [["stage", *kinds]]
    for stage in shares["stages"]:
        name = "  " * stage["depth"] + stage["name"]
        rows.append([name, *(_percent(stage[kind]) for kind in kinds)])
    rows.append(["(server)", _percent(shares["server"]), None, None])
    rows.append(["(idle)", None, _percent(shares["idle"]), None])
    return [table(rows, indent="  "), *[_GPU_TIMES] * on_gpu]


def _percent(share: float) -> str | None:
    return f"{share:.0%}" if share > 0.005 else None


def _of(entry: dict[str, Any]) -> str:
    return "" if entry["source"] is None else f" of {entry['source']!r}"


def _cluster(cluster: dict[str, Any]) -> list[str]:
    keys = ["machine", "pid", "state", "batches", "restarts"]
    replicas = [["replica", *keys]]
    for replica in cluster["replicas"]:
        replicas.append([replica[key] for key in ("number", *keys)])
    machines = [["machine", "pid", "state", "trainers", "samples/s"]]
    for machine in cluster["machines"]:
        state = machine["state"] + ", holds others up" * machine["holds_others_up"]
        rate = f"{machine['samples_per_second']:,.1f}"
        machines.append([machine["name"], machine["pid"], state, machine["trainers"], rate])
    lines = [table(replicas, indent="  "), table(machines, indent="  ")]
    if again := cluster["batches_made_again"]:
        lines.append(f"  {again:,} batches were made again for machines that had fallen behind")
    return lines


def _text(as_json: bool) -> str:
    found, loaders = streams(), shared_loaders()
    if as_json:
        return json.dumps({"version": _JSON_VERSION, "streams": found, "loaders": loaders})
    nothing = f"No streams in {stream_dir()}. Start one with: python -m gensocket"
    shared = "\n".join(f"{one['name']} (pid {one['pid']}): {summary(one)}" for one in loaders)
    return "\n\n".join(filter(None, [*map(_render, found), shared])) or nothing


def _main() -> None:
    parser = argparse.ArgumentParser(
        "python -m gensocket.status",
        description="Show the running streams, their trainers, and who waits for whom.",
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--watch", action="store_true", help="repeat each second until Ctrl-C")
    arguments = parser.parse_args()
    redraw = arguments.watch and not arguments.json and sys.stdout.isatty()
    try:
        startup.finish()
        while True:
            print(_CLEAR_SCREEN * redraw + _text(arguments.json), flush=True)
            if not arguments.watch:
                return
            time.sleep(1)
    except (KeyboardInterrupt, BrokenPipeError):
        return
    except GensocketError as error:
        sys.exit(f"error: {printable(error)}")


if __name__ == "__main__":
    _main()
