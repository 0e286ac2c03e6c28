"""A chat server on a loopback port that misbehaves on request."""

import json
import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import sparring
from sparring import Request, View

CARD = View(rules="Play well.", observation="You hold the king.", actions=("pass", "bet"))
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


@dataclass
class Answer:
    """`before` runs first, and may block. `cut` closes the connection half way, and `drip` sends byte by byte."""

    body: Any
    status: int = 200
    headers: dict = field(default_factory=dict)
    before: Any = lambda: None
    cut: bool = False
    drip: bool = False


def says(content, finish_reason="stop", usage=USAGE, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return Answer({"choices": [choice], "usage": usage})


def fails(status, message="It broke", **headers):
    return Answer({"error": {"message": message, "code": None}}, status, headers)


def first_move(body):
    return says(body["messages"][-1]["content"].partition("Answer with ")[2].partition("]")[0] + "]")


def ask(policy, view=CARD, **request):
    [decision] = policy.act([Request(view=view, agent="a", **request)])
    return decision


def ask_many(policy, count):
    return policy.act([Request(view=CARD, agent="a", seed=seed) for seed in range(count)])


class FaultyServer(ThreadingHTTPServer):
    """Gives the answers in `script` in order, and then `otherwise`. Each may be a function of the request's body."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.otherwise = [], first_move
        self.bodies, self.headers, self.paths, self.times = [], [], [], []
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def policy(self, **settings):
        return sparring.load_policy({"kind": f"api:small@{self.url}", **settings})

    def hang(self):
        return Answer("", before=self.closing.wait)

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Books:
    """Bills every request that reaches the model, however it ends. A token is 1e-6 in, and 1e-4 out.

    Its reasoning shows only in `total_tokens`, and `reasoning` is the most that it does.
    """

    def __init__(self, server, reasoning=90, faults=0.3):
        self.server, self.reasoning, self.faults = server, reasoning, faults
        self.billed, self.random = 0.0, random.Random(0)
        server.otherwise = self

    def spec(self, model="small", **settings):
        settings = {"max_tokens": 100, "output_allowance": 200, "timeout": 1, "max_retries": 9} | settings
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        return f"api:{model}@{self.server.url}(input_price=1, output_price=100, {listed})"

    def __call__(self, body):
        prompt = 500 + sum(len(message["content"].encode()) for message in body["messages"])  # a token for each byte
        with self.server.lock:
            output = 10 + self.random.randint(self.reasoning // 2, self.reasoning)
            self.billed += prompt * 1e-6 + output * 1e-4
            fault = self.random.randrange(5) if self.random.random() < self.faults else None
        usage = {"prompt_tokens": prompt, "completion_tokens": 10, "total_tokens": prompt + output}
        move = first_move(body).body["choices"][0]["message"]["content"]
        good = says(move, usage=usage)
        faults = [fails(500), self.server.hang(), says(move, "error", usage), says(move, usage=None)]
        return good if fault is None else [*faults, replace(good, cut=True)][fault]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        server = self.server
        if not (sent := self.rfile.read(int(self.headers["Content-Length"]))):
            return
        body = json.loads(sent)
        with server.lock:
            server.bodies.append(body)
            server.headers.append(self.headers)
            server.paths.append(self.path)
            server.times.append(time.time())
            answer = server.script.pop(0) if server.script else server.otherwise
        self.reply(answer(body) if callable(answer) else answer)

    def reply(self, answer):
        answer.before()
        is_text = isinstance(answer.body, str)
        data = (answer.body if is_text else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        kind = "text/html" if is_text else "application/json"
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **answer.headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        while answer.drip and data and not self.server.closing.wait(0.05):
            self.wfile.write(data[:1])
            data = data[1:]
        self.wfile.write(data[: len(data) // 2] if answer.cut else data)
        self.close_connection = answer.cut

    def log_message(self, *details):
        pass
