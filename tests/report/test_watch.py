"""`report --watch`, beside work that is really going on."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest

import sparring
from sparring import SparringError
from sparring.report import command, watch
from sparring.runs import Run
from tests.helpers import SPARRING, cli_here
from tests.report.browsing import IN_A_BROWSER, QUICK
from tests.report.quiz import train_signs

LIVE = "data-until="
slow, needs_chromium = IN_A_BROWSER


class Watcher:
    """Watches in a thread, and where it would rest, waits to be told to look again."""

    def __init__(self, folder, threads):
        self.folder, self.options, self.result = folder, {}, None
        self._threads, self._looked, self._orders = threads, Queue(), Queue()

    def rest(self, seconds):
        self._looked.put(seconds)
        if error := self._orders.get(timeout=120):
            raise error

    def start(self, error=None):
        if self.result:
            self._orders.put(error)
        else:
            self.result = self._threads.submit(sparring.report, self.folder, watch=True, **self.options)
            self.result.add_done_callback(self._looked.put)

    def look(self, error=None):
        self.start(error)
        self._looked.get(timeout=120)
        page = self.options.get("out", self.folder / "report.html")
        return page.read_text("utf-8") if page.exists() else ""


@pytest.fixture
def watcher(tmp_path, monkeypatch):
    with ThreadPoolExecutor(1) as threads:
        watcher = Watcher(tmp_path / "work", threads)
        monkeypatch.setattr(watch, "sleep", watcher.rest)
        yield watcher
        watcher._orders.put(KeyboardInterrupt)


def train(folder, progress):
    return sparring.train("kuhn-table", out=folder, settings=QUICK | {"steps_every": 1}, progress=progress)


def stopped_run(folder):
    def stop(row, updates):
        if row["update"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(folder, stop)
    return Run(folder)


def test_the_page_follows_a_run_and_ends_as_training_wrote_it(watcher):
    page, shown = watcher.folder / "report.html", {}

    def look(row, updates):
        if row["update"]:
            shown[row["update"]], written = watcher.look(), page.stat()
            watcher.look()
            assert page.stat().st_mtime_ns == written.st_mtime_ns  # as nothing has changed

    train(watcher.folder, look)
    trainings = page.stat()
    assert all(LIVE in text and f"<dd>{update}</dd>" in text for update, text in shown.items())
    assert [*shown] == [1, 2, 3, 4]
    assert LIVE not in watcher.look()
    assert (watcher.result.result().warnings, page.stat().st_mtime_ns) == ([], trainings.st_mtime_ns)
    assert not [*watcher.folder.glob(".*.partial")]


def test_a_page_that_was_begun_before_training_ended_does_not_replace_its_last(watcher, monkeypatch):
    made, ended, make = Queue(), Queue(), command.run_so_far

    def slowly(*arguments):
        page = make(*arguments)
        made.put(page)
        ended.get(timeout=120)
        return page

    def begin(row, updates):
        if row["update"] == 2:
            watcher.start()
            made.get(timeout=120)

    monkeypatch.setattr(command, "run_so_far", slowly)
    train(watcher.folder, begin)
    trainings = (watcher.folder / "report.html").read_text("utf-8")
    for _ in range(2):
        ended.put(None)
    assert watcher.look() == trainings
    watcher.result.result(timeout=120)
    assert (watcher.folder / "report.html").read_text("utf-8") == trainings


@pytest.mark.parametrize("kind", ["comparison", "arena"])
def test_other_work_is_followed_too(watcher, kind):
    pages = []

    def look(*_):
        if (watcher.folder / f"{kind}.json").exists():
            pages.append(watcher.look())

    if kind == "arena":
        sparring.arena("kuhn", "random", "cfr", budget=400, out=watcher.folder, progress=look)
    else:
        vary = {"learner.estimator": ["grpo", "mars"]}
        sparring.compare("kuhn-table", vary=vary, seeds=1, settings=QUICK, out=watcher.folder, progress=look)
    assert LIVE in pages[-1]
    assert LIVE not in (last := watcher.look())
    assert ", unfinished" not in last
    assert watcher.result.result().kind == kind
    assert not any("Stopped" in warning for warning in watcher.result.result().warnings)


def test_a_run_that_died_is_said_to_have(watcher):
    with stopped_run(watcher.folder).locked():
        assert LIVE in watcher.look()
    page = watcher.look()
    assert (LIVE in page, "the run has not finished" in page, "run, unfinished" in page) == (False, True, True)
    assert watcher.result.result().warnings[0].startswith("Stopped")


def test_a_file_that_the_user_puts_there_is_left(watcher, tmp_path):
    watcher.options["out"] = page = tmp_path / "page.html"
    with stopped_run(watcher.folder).locked():
        assert LIVE in watcher.look()
        page.write_text("mine")
        assert watcher.look() == "mine"
    with pytest.raises(SparringError, match="no longer Sparring's page"):
        watcher.result.result()
    with pytest.raises(SparringError, match="already exists"):
        sparring.report(watcher.folder, out=page, watch=True)


def test_a_source_that_cannot_change_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text("episode,reward\n0,1\n")
    refused = cli_here("report", tmp_path / "log.csv", "--watch")
    assert (refused.returncode, "--watch follows the folder of a run" in refused.stderr) == (2, True)
    assert not (tmp_path / "log.html").exists()


@slow
def test_ctrl_c_ends_the_command_and_the_reloading(tmp_path):
    with (run := stopped_run(tmp_path / "run")).locked():
        arguments = [*SPARRING, "report", run.path, "--watch", "--json"]
        process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        while process.poll() is None and not run.report.exists():
            time.sleep(0.05)
        assert LIVE in run.report.read_text("utf-8")
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=120)
    assert (process.returncode, json.loads(out)["path"], "Keeping" in err) == (0, str(run.report), True)
    assert LIVE not in run.report.read_text("utf-8")


@slow
@needs_chromium
def test_an_open_page_reloads_in_place_until_the_watcher_ends(watcher, show, browser):
    def reloads(seconds=15):
        """Whether the page asks to be loaded again while so much time passes."""
        page.evaluate("""() => navigation.onnavigate = (event) => {
            if (event.navigationType === "reload") window.asked = true, event.preventDefault();
        }""")
        page.clock.run_for(seconds * 1000)
        return page.evaluate("Boolean(window.asked)")

    def reload():
        with page.expect_event("load"):
            page.clock.run_for(10_000)

    browser.clock.install()
    browser.clock.pause_at(time.time() + 60)
    with stopped_run(watcher.folder).locked():
        watcher.look()
        page = show(watcher.folder / "report.html")
        page.get_by_role("link", name="Curves").click()
        page.locator("summary", has_text="config.toml").click()
        page.locator("[type=search]").first.fill("queen")
        assert not reloads()
        page.locator("[type=search]").first.blur()
        page.get_by_label("Pause").check()
        assert not reloads()
        page.get_by_label("Pause").uncheck()
        page.evaluate("navigation.onnavigate = null; scrollTo(0, 777)")
        view = page.url
        reload()
        page.wait_for_function("() => scrollY === 777")
        assert (page.url, page.locator("details[open]", has_text="config.toml").count()) == (view, 1)

        browser.clock.set_system_time(time.time() + 3600)  # as if the watcher had been killed long ago
        reload()
        assert "no longer kept current" in page.locator(".live").inner_text()
        assert not reloads()
        watcher.look(KeyboardInterrupt)
    browser.clock.set_system_time(time.time())
    page.reload()
    assert not reloads()


def test_the_fields_to_slice_by_outlast_the_training(watcher):
    watcher.options = {"by": "answer"}
    train_signs(watcher.folder, progress=lambda row, updates: row["update"] == 3 and watcher.look())
    assert "answer = sign: zero" in watcher.look()
