"""`report --watch`: keeps the page of a run, a comparison or an arena current until the work ends."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic, sleep, time

from filelock import FileLock, Timeout

from sparring.core.errors import SparringError
from sparring.core.io import PARTIAL, writing
from sparring.report.alarms import Alarm
from sparring.report.page import Page
from sparring.report.text import counted
from sparring.runs import Run
from sparring.runs.arena import ArenaFolder
from sparring.runs.comparison import Comparison
from sparring.runs.workspace import LOCK, SNAPSHOT, is_report

Work = Run | Comparison | ArenaFolder
_Stamp = tuple[int, int, int] | None
_LEAST_REST = 2.0  # seconds between two looks at the folder
_REST_PER_WORK = 9  # so watching takes at most a tenth of the time
_LEASE = 600  # seconds for which a page goes on reloading, in case the watcher is killed and cannot tell it to stop
_log = logging.getLogger("sparring")


def watch_page(work: Work, make: Callable[[], Page], file: Path, *, sliced: bool) -> Page:
    """Write what `make` gives whenever the folder has changed. Returns the last page, which reloads no more.

    The page that training ends with is left to stand, unless ours is `sliced` by fields that the user chose.
    """
    target = _Target(file, trainings=isinstance(work, Run) and not sliced and file.resolve() == work.report.resolve())
    try:
        _follow(work, make, target)
        page = make()
    except BaseException as error:
        if not target.live:
            raise
        target.write(target.live)
        if isinstance(error, KeyboardInterrupt):
            return target.live
        raise
    if left := _left_undone(work):
        text = f"No process is {work.doing} here, and {left}. Continue it with --resume."
        page = replace(page, snapshot=True, alarms=[Alarm("Stopped", text), *page.alarms])
    target.write(page)
    return page


def _follow(work: Work, make: Callable[[], Page], target: "_Target") -> None:
    shown, renew_at, complaint = None, 0.0, ""
    if _in_use(work):
        _log.warning("Keeping %s current until the %s ends. Ctrl-C stops only this.", target.file, work.holds)
    while _in_use(work):
        target.refuse_a_users_file()
        started, state = monotonic(), _state(work.path, target.file)
        try:
            if state != shown or time() > renew_at:
                if state != shown or not target.live:
                    target.live = replace(make(), snapshot=True)
                target.write(replace(target.live, live_until=time() + _LEASE))
                shown, renew_at = state, time() + _LEASE / 2
        except SparringError as error:  # as when an arena has no games yet, or a file goes while it is read
            if str(error) != complaint:
                _log.warning("The page will be tried again: %s", complaint := str(error))
        sleep(max(_LEAST_REST, _REST_PER_WORK * (monotonic() - started)))


class _Target:
    """The page's file, which training and the user may write too. `live` is the last page of the live work."""

    def __init__(self, file: Path, *, trainings: bool) -> None:
        self.file = file.resolve()
        self.live: Page | None = None
        self._replaceable = _stamp(self.file)  # what was there at the start, which `report` has checked
        self._trainings = trainings

    def write(self, page: Page) -> None:
        """The draft is whole and on disk before the file is looked at, so that nothing slow lies in between."""
        draft = self.file.with_name(f".{self.file.name}.watched.{os.getpid()}{PARTIAL}")
        try:
            page.write(draft)
            with writing(self.file):
                with suppress(FileNotFoundError):
                    shutil.copymode(self.file, draft)
                self.refuse_a_users_file()
                if not self._is_trainings_own():
                    draft.replace(self.file)
        finally:
            draft.unlink(missing_ok=True)

    def refuse_a_users_file(self) -> None:
        if _stamp(self.file) not in (None, self._replaceable) and not is_report(self.file):
            raise SparringError(f"{self.file} is no longer Sparring's page, so it is left as it is. Choose another -o.")

    def _is_trainings_own(self) -> bool:
        """The page that training ends with has more than ours can, such as the equilibrium of a user's game."""
        if not self._trainings or _stamp(self.file) in (None, self._replaceable):
            return False
        with self.file.open("rb") as page:
            return page.read(len(SNAPSHOT)) != SNAPSHOT.encode()


def _in_use(work: Work) -> bool:
    """Whether a process holds the folder's lock. The system frees that when its holder dies."""
    if not (work.path / LOCK).exists():
        return False
    with writing(work.path):
        try:
            with FileLock(work.path / LOCK, blocking=False):
                return False
        except Timeout:
            return True


def _left_undone(work: Work) -> str:
    """An arena does not record why it ended, and its schedule may rightly leave some of the budget."""
    if isinstance(work, Run):
        return "" if work.finished(work.config()["updates"]) else "the run has not finished"
    if isinstance(work, Comparison):
        manifest = work.manifest()
        left = manifest.seeds * len(manifest.grid.variants) - sum(not _left_undone(run) for run in work.own_runs())
        return f"it has {counted(left, 'run')} to finish" if left else ""
    results = work.results()
    left = work.manifest().budget - (int(results.ids("game", "group", "episode").max()) + 1 if results else 0)
    return f"its budget has {counted(left, 'game')} left, which the schedule may not have needed" if left > 0 else ""


def _state(folder: Path, page: Path) -> dict[Path, _Stamp]:
    """Hidden files are locks, or are still being written."""
    files = (Path(root, name) for root, _, names in os.walk(folder.resolve()) for name in names if name[0] != ".")
    return {file: _stamp(file) for file in files if file != page}


def _stamp(file: Path) -> _Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
