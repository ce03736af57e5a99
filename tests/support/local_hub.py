"""A model hub on this machine, for the real clients, with an empty cache."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api


class Hub(ThreadingHTTPServer):
    commit = "c" * 40

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.models, self.fetched, self.refused, self.is_up = {}, [], [], True

    @contextlib.contextmanager
    def unreachable(self):
        self.is_up = False
        yield
        self.is_up = True


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        owner, name, action, _, *file = [*path.removeprefix("/api/models").split("/")[1:], "", ""]
        if not hub.is_up:
            hub.refused.append(path)
            return self.answer(400)
        if (folder := hub.models.get(f"{owner}/{name}")) is None:
            return self.answer(404, error="RepoNotFound")
        files = {str(one.relative_to(folder)): one for one in folder.rglob("*.*")}
        file = "/".join(filter(None, file))
        if action == "resolve":
            if file not in files:
                return self.answer(404, error="EntryNotFound")
            hub.fetched += [file] * (self.command == "GET")
            return self.answer(200, files[file].read_bytes())
        if action == "tree":
            about = [
                {"type": "file", "path": key, "size": one.stat().st_size, "oid": "0"}
                for key, one in files.items()
                if key.startswith(file)
            ]
        else:
            about = {"id": name, "sha": hub.commit, "siblings": [{"rfilename": f} for f in files]}
        self.answer(200, json.dumps(about).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def local_hub(cache, monkeypatch):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
