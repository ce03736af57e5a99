"""Check gensocket on this machine's GPU, in under 9 minutes, and write a report to send us.

It needs no network and no cached model. The exit status is 0 if every part passed, 1 if any
failed, missed a target or ran out of time, 2 if there is no GPU, and 3 if the only fault is
that something could not be run. A rehearsal's is 0 unless a part failed.
"""

import argparse
import importlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

_BEGAN = time.monotonic()  # Before the slow imports, which count too.

from benchmarks.gpu import chat, delivery, generators, machine, page, parts, suites, trainers  # noqa: E402
from benchmarks.gpu.parts import Bench, Part, Result  # noqa: E402

SECONDS = 530
PARTS = [
    Part("doctor", 40, suites.doctor),
    Part("first_tests", 80, suites.first_tests, ("pytest",)),
    Part("diffusion", 50, generators.diffusion),
    Part("broadcast", 25, delivery.broadcast),
    Part("host_copies", 10, delivery.host_copies),
    Part("other_tests", 100, suites.other_tests, ("pytest",)),
    Part("sweep", 55, trainers.without_mps),
    Part("sweep_mps", 50, trainers.with_mps),
    Part("tuning", 25, generators.tuning),
    Part("upload", 15, delivery.upload),
    Part("encode", 40, trainers.probes, ("transformers", "torchvision")),
    Part("language_model", 20, generators.language_model, ("transformers",)),
    Part("chat", 20, chat.run, ("transformers",)),
    Part("image_stages", 15, generators.image_stages),
    Part("compile_tests", 40, suites.compile_tests, ("pytest",)),
]
_MACHINE = Part("machine", 40, machine.describe)


def exit_status(results: list[Result], rehearsal: bool) -> int:
    statuses = {result.status for result in results} - {parts.PASSED}
    if statuses - {parts.INCOMPLETE, parts.NOT_RUN}:
        return 1
    return 3 if statuses and not rehearsal else 0


def check(plan: list[Part], bench: Bench, report: Path, command: str, deadline: float) -> int:
    """Run the parts in order, rewriting the report around each. Returns the exit status."""
    found = parts.run(_MACHINE, bench, _MACHINE.seconds)
    if found.status == parts.NOT_RUN:
        print(f"{found.output}error: {found.detail}. To try the check without one, add --rehearse.")
        return 2
    results = {part.name: Result() for part in plan}
    if found.status != parts.PASSED:
        results = {_MACHINE.name: found, **results}

    def write() -> None:
        report.write_text(page.render(command, found.output, results, bench.rehearsal), "utf-8")

    print(f"Writing {report}")
    last = found
    for place, part in enumerate(plan):
        if last.status == parts.STOPPED:
            break
        seconds = parts.limit(plan[place:], deadline - time.monotonic())
        results[part.name] = Result(parts.RUNNING, "")
        write()
        print(f"{part.name} (at most {seconds:.0f} s): ", end="", flush=True)
        last = results[part.name] = parts.run(part, bench, seconds)
        print(f"{last.status} in {last.seconds:.0f} s. {last.detail}".strip(), flush=True)
    write()
    print(f"{page.summary(results)}\nThe report is in {report}")
    return exit_status(list(results.values()), bench.rehearsal)


def main(words: list[str]) -> int:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="part", help=f"any of {', '.join(names)} (default: all)"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run at a tiny size, on the CPU, with no GPU"
    )
    parser.add_argument(
        "--report", type=Path, default=Path("outputs/gpu.md"), help="default: %(default)s"
    )
    arguments = parser.parse_args(words)
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no part named {', '.join(unknown)}. Choose from {', '.join(names)}.")
    try:
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=arguments.report.parent).close()
        if arguments.report.exists():
            arguments.report.open("a").close()
    except OSError as error:
        parser.error(f"cannot write {arguments.report}: {error.strerror}. Choose another --report.")
    plan = [part for part in PARTS if part.name in (arguments.names or names)]
    command = " ".join([parser.prog, *["--rehearse"] * arguments.rehearse, *arguments.names])
    # Absolute, because tests start commands in other folders.
    paths = filter(None, [str(suites.ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    os.environ["HF_HUB_OFFLINE"] = "1"
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # This import starts CUDA, so only parts that have no GPU can share it.
        importlib.import_module("benchmarks.diffusion")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["GENSOCKET_DIR"] = scratch
        bench = Bench(Path(scratch), arguments.rehearse)
        return check(plan, bench, arguments.report, command, _BEGAN + SECONDS)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("Stopped.")
