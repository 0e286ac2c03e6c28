"""Time episodes against a slow chat server: all at once, and one at a time.

    python benchmarks/api_concurrency.py [--episodes 32] [--latency 0.2] [--repeats 3]

The server is another process on a loopback port, which waits and then plays the first legal action. The cache is on
and starts empty. Each timing is the median of the repeats, and includes opening the connections.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import socket
import tempfile
import time
from contextlib import suppress
from statistics import median

import sparring


def serve(listener, latency):
    async def answer(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                request = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head, re.I)[1]))
                move = re.search(r"Answer with (\[.*?\])", request.decode())[1]
                body = json.dumps({"choices": [{"message": {"content": move}, "finish_reason": "stop"}]}).encode()
                await asyncio.sleep(latency)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        writer.close()

    async def forever():
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    asyncio.run(forever())


def seconds(url, episodes, at_once):
    with tempfile.TemporaryDirectory() as cache:
        policy = sparring.load_policy({"kind": "api", "model": "slow", "url": url, "cache": cache})
        start = time.perf_counter()
        played = sparring.play("kuhn", policy, episodes=episodes, at_once=at_once)
        elapsed = time.perf_counter() - start
    assert played.results.outcomes() == {"finished": episodes}
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--latency", type=float, default=0.2, help="in seconds")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=serve, args=(listener, options.latency), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        seconds(url, 1, 1)  # imports
        timings = [[seconds(url, options.episodes, n) for n in (1, options.episodes)] for _ in range(options.repeats)]
    serial, concurrent = map(median, zip(*timings, strict=True))
    print(f"{options.episodes} episodes of Kuhn poker, with {options.latency * 1000:g} ms of latency")
    print(f"one at a time: {serial:.2f} s\nall at once: {concurrent:.2f} s, {serial / concurrent:.1f} times as fast")


if __name__ == "__main__":
    main()
