import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path(__file__).parent


@contextmanager
def serving(script, **env):
    """The URL and the process of a server. Its socket listens from the start, so a client need not wait for it."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url, descriptor = f"http://127.0.0.1:{listening.getsockname()[1]}", listening.fileno()
        command = [sys.executable, FOLDER / script, str(descriptor)]
        process = subprocess.Popen(command, pass_fds=[descriptor], env=os.environ | env)
    try:
        yield url, process
    finally:
        process.kill()
        process.wait()


@contextmanager
def dead_url():
    """A port that is ours, and refuses every connection."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"
