"""Logging of a run's metrics to TensorBoard and Weights & Biases. `metrics.jsonl` stays the record."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module

from sparring.core.errors import SparringError
from sparring.core.io import read_text, write_text
from sparring.learn.trainer import Progress, Row
from sparring.runs import Run
from sparring.runs.folder import EVENTS

Log = Callable[[Row], None]


def check_installed(trackers: Sequence[str]) -> None:
    """Import the trackers' libraries, so that a missing one is found before a model is loaded."""
    for name in trackers:
        import_module(name)


@contextmanager
def tracking(run: Run, trackers: Sequence[str], progress: Progress) -> Iterator[Progress]:
    """Yields a `progress` that also feeds the trackers. One that is new to the run first gets the rows so far."""

    def log_all(row: Row, updates: int) -> None:
        for log in logs:  # they get what `metrics.jsonl` has, which is no timing
            log({name: value for name, value in row.items() if name != "seconds"})
        progress(row, updates)

    with ExitStack() as stack:
        logs = [stack.enter_context(_TRACKERS[name](run)) for name in dict.fromkeys(trackers)]
        yield log_all


@contextmanager
def _tensorboard(run: Run) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(row: Row) -> None:
        for name, value in row.items():
            if name != "update" and isinstance(value, int | float):
                writer.add_scalar(name, value, row["update"])

    history = run.metrics()
    missed = [] if any(run.tensorboard.glob(f"*{EVENTS}")) else history
    # What a killed run logged after its last checkpoint is about to be logged again.
    since = len(history) - len(missed)
    with SummaryWriter(run.tensorboard, purge_step=since, flush_secs=10, filename_suffix=EVENTS) as writer:
        for row in missed:
            log(row)
        yield log


@contextmanager
def _wandb(run: Run) -> Iterator[Log]:
    import wandb

    id_file = run.wandb / "id"
    known = read_text(id_file).strip() if id_file.is_file() else None
    try:
        remote = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "sparring"),
            name=os.environ.get("WANDB_NAME", run.path.resolve().name),
            dir=run.path,
            id=known,
            resume="allow" if known else None,
            config=run.config(),
            reinit="create_new",  # the caller may have a run of their own
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise SparringError(f"Weights & Biases did not start: {error}") from error
    with remote:
        write_text(id_file, remote.id)
        remote.define_metric("*", step_metric="update")  # its own step cannot go back, as a resume may
        for row in () if known else run.metrics():
            remote.log(row)
        yield remote.log


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
