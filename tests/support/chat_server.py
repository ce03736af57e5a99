"""A stand-in for vLLM or llama.cpp on loopback, which runs a tiny model greedily."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from tiny_chats import VOCABULARY, said

BROKEN = VOCABULARY.index("\ufffd")
"""It plays part of a character, whose log-probability llama.cpp does not list."""


class Server(ThreadingHTTPServer):
    """`meddle` gets each answer's reply, and returns a status and reply, or `None` to hang up."""

    request_queue_size = 64

    def __init__(self, model, owner, meddle):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.owner, self.meddle = model, owner, meddle
        self.url, self.bodies, self.keys = f"http://127.0.0.1:{self.server_port}/v1", [], set()

    def reply(self, path, body):
        tokens, rows, text = [], [], ""
        while len(tokens) < body["max_tokens"] and 0 not in tokens:
            logits = self.model(torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            rows.append(logits.log_softmax(0).tolist())
            tokens.append(
                body["logit_bias"][0][0] if "logit_bias" in body else int(logits.argmax())
            )
            if any(stop in said(tokens) for stop in body.get("stop", ())):
                break
            text = said(tokens)
        stopped = text != said(tokens)
        if path == "/v1/completions":
            logprobs = {"token_logprobs": list(map(max, rows))}
            reason = "stop" if stopped or 0 in tokens else "length"
            choice = dict(token_ids=tokens, logprobs=logprobs, text=text, finish_reason=reason)
            return {"choices": [choice]}
        listed = [
            {
                "id": token,
                "logprob": row[token],
                "top_logprobs": [{"id": n, "logprob": one} for n, one in enumerate(row)],
            }
            for token, row in zip(tokens[: -1 if stopped else None], rows, strict=False)
            if token != BROKEN
        ]
        reason = "word" if stopped else "eos" if 0 in tokens else "limit"
        return dict(tokens=tokens, completion_probabilities=listed, content=text, stop_type=reason)

    def handle_error(self, request, client_address):
        pass  # A client that closes leaves broken pipes.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"data": [{"owned_by": self.server.owner}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        if sent := self.server.meddle(self.server.reply(self.path, body)):
            self._send(*sent)

    def _send(self, status, reply):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(model, owner="vllm", meddle=lambda reply: (200, reply)):
    with Server(model, owner, meddle) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join(10)
