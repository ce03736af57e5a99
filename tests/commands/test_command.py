"""`python -m gensocket` and the doctor."""

import contextlib
import io
import os
import pty
import runpy
import select
import signal
import subprocess
import sys

import pytest
import torch
from processes import DEADLINE, ROOT, eventually
from sources import status

import gensocket
from gensocket import Consumer, doctor


def read_images():
    with Consumer() as loader:
        return list(loader)


def test_three_trainers_share_the_real_diffusion_model(processes):
    server = processes.serve(
        "producer.size=6", "producer.batch_size=2", "min_consumers=3", "epochs=1"
    )
    with Consumer() as idle:  # It keeps the server up, so that we can ask what it made.
        trainers = [processes.call(read_images) for _ in range(3)]
        first, *others = [trainer.receive() for trainer in trainers]
        assert status()["samples_made"] == 6
        assert idle.info["config"]["producer"]["model"] == "google/ddpm-cifar10-32"
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    images = torch.cat([batch["image"] for batch in first])
    assert images.shape == (6, 3, 32, 32) and 0 <= images.min() < 0.3 < 0.7 < images.max() <= 1
    output = server.succeeds()
    route = "cuda:0, transport cuda-ipc" if torch.cuda.is_available() else "cpu, transport shm"
    assert "gensocket.Consumer('default')" in output and f"device {route}" in output
    assert output.count(" joined; ") == output.count(" left; ") == 4 and "\x1b[2K" not in output


def command_line(folder, *arguments):
    """The command, in a process that has torch loaded already. Returns its exit and output."""
    os.chdir(folder)
    sys.argv = ["gensocket", *arguments]
    with contextlib.redirect_stdout(output := io.StringIO()):
        try:
            runpy.run_module("gensocket", run_name="__main__")
        except SystemExit as exit:
            return exit.code, output.getvalue()
    return None, output.getvalue()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["producer=difusion"], "Did you mean 'diffusion'?"),
        (["producer.stpes=3"], "Did you mean 'steps'?"),
        (["epoch=3"], "Did you mean 'epochs'?"),
        (["producer=shapes", "batch_size=4"], "Did you mean 'producer.batch_size'?"),
        (["producer=shapes", "+batch_size=4"], "Write producer.batch_size="),
        (["cluster.replicas=2"], "add cluster=ray"),
        (["producer"], "Write key=value"),
        (["epochs=many"], "epochs must be a whole number"),
        (["name=a/b"], "cannot name a stream"),
        (["device=cuda:63"], "cuda:63"),
        (["producer=image_folder"], "producer.root"),
        (["producer._target_=nowhere.Mine"], "Cannot import nowhere.Mine"),
        (["producer=shapes", "+producer.colour=red"], "colour"),
        (["producer=shapes", "producer.batch_size=0"], "batch_size"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_mistake_gives_a_short_message(processes, tmp_path, arguments, words):
    message, _ = processes.call(command_line, tmp_path, *arguments).receive()
    assert message.startswith("error: ") and words in message
    assert "Traceback" not in message and len(message.splitlines()) <= 3


def test_help_lists_every_producer_and_a_users_own(processes, tmp_path):
    (group := tmp_path / "my conf" / "producer").mkdir(parents=True)
    (group / "mine.yaml").write_bytes(b"\xef\xbb\xbf# My own\r\n_target_: mine.Mine\r\n")
    _, text = processes.call(command_line, tmp_path, "--config-dir", "my conf", "--help").receive()
    names = [path.stem for path in (ROOT / "conf" / "producer").glob("*.yaml")]
    assert len(names) > 10 and all(f"\n  {name}  " in text for name in names)
    assert "  mine              My own\n" in text


def test_a_config_may_have_a_byte_order_mark(processes, tmp_path):
    (group := tmp_path / "conf" / "producer").mkdir(parents=True)
    (group / "mine.yaml").write_bytes("# Café\r\nword: naïve\r\n".encode("utf-8-sig"))
    arguments = ("--config-dir", "conf", "producer=mine", "--cfg", "job")
    assert "  word: naïve\n" in processes.call(command_line, tmp_path, *arguments).receive()[1]


def test_a_config_in_another_encoding_is_refused_by_name(processes, tmp_path):
    (tmp_path / "mine.yaml").write_bytes("word: naïve\n".encode("utf-16"))
    said = processes.call(command_line, tmp_path, "--config-dir", ".").receive()
    assert "mine.yaml is not UTF-8. Save it as UTF-8." in str(said)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly(processes, stream_dir, tmp_path, number):
    server = processes.serve("producer=dataset", "producer.num_workers=2", "name=7")
    batches = iter(Consumer("7"))
    next(batches)
    os.killpg(server.pid, number)
    output = server.succeeds()
    with pytest.raises(gensocket.StreamEnded):
        list(batches)
    assert output.endswith("Stopped.\n") and "Traceback" not in output
    assert os.listdir(stream_dir) == [] and [p.suffix for p in tmp_path.iterdir()] == [".log"]


def test_a_terminal_gets_a_live_rate(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gensocket", "producer=shapes"]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, cwd=tmp_path, env=environment) as server:
        screen = bytearray()

        def shows(text):
            if select.select([ours], [], [], 0)[0]:
                screen.extend(os.read(ours, 4096))
            return text in screen

        try:
            with Consumer(connect_timeout=DEADLINE):
                eventually(lambda: shows(b"| 1 trainer | idle\r\x1b[2K"))
        finally:
            server.terminate()
    assert b"samples/s" in screen
    os.close(ours), os.close(theirs)


def test_the_doctor_checks_a_round_trip(processes):
    output = processes.command("-m", "gensocket.doctor", warm=True).succeeds()
    assert torch.__version__.partition("+")[0] in output and "shm, cpu to cpu: ok" in output
    assert ("cuda-ipc, cuda:0 to cuda:0: ok" in output) == torch.cuda.is_available()


def test_the_doctor_notices_wrong_bytes(monkeypatch):
    monkeypatch.setattr(doctor, "_batch", lambda number: torch.zeros(16, 2**16, dtype=torch.uint8))
    assert "not those that were sent" in doctor._round_trip("cpu", "cpu", "shm")
