"""The command `serve`."""

import threading
from contextlib import suppress
from typing import Annotated

import typer

import sparring
from sparring.cli import display


def serve(
    policy: Annotated[str, typer.Argument(help="A language model: a run, RUN@best, hf:NAME or api:MODEL@URL.")],
    port: Annotated[int, typer.Option(help="0 takes any free one.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but the loopback needs a key in SPARRING_API_KEY.")
    ] = "127.0.0.1",
    batch_size: Annotated[int, typer.Option(help="The most requests that are answered together.")] = 64,
    sampler: Annotated[
        bool, typer.Option("--sampler", help="Serve a training run's `vllm:URL` sampler, in place of the chat APIs.")
    ] = False,
) -> None:
    """Serve a language model behind OpenAI's and Anthropic's APIs, with the prompts that it had in training."""
    with (
        sparring.serve(policy, host=host, port=port, batch_size=batch_size, sampler=sampler) as url,
        suppress(KeyboardInterrupt),
    ):
        display.print_text(f"Serving {policy} at {url}. Ctrl-C stops it.")
        threading.Event().wait()
