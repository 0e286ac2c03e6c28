"""MCP servers as a task's tools, against the real package. Whatever starts a server is slow."""

import gc
import pickle
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import sparring
from sparring import Outage, SparringError, Task
from sparring.core.specs import anchored, file_in, with_file
from sparring.games.messages import ToolCall
from sparring.games.tasks.tools import Toolbox
from sparring.play.config import batches, episode_specs
from tests.games.servers import FOLDER, dead_url, serving
from tests.helpers import cli, cli_here

NOTES = f"mcp:python {shlex.quote(str(FOLDER / 'mcp_notes.py'))}"
TOKEN = "opensesame-123"
slow = pytest.mark.slow


def calling(*calls):
    """A policy that makes one call a turn, and then repeats the last result."""

    def policy(view):
        made = sum(message.role == "tool" for message in view.messages)
        return calls[made] if made < len(calls) else view.messages[-1].content

    return policy


def task_of(tools, replies=None, **settings):
    def reward(reply):
        if replies is not None:
            replies.append(reply)
        return 1

    return Task(["Go."], tools=tools, reward=reward, worst_return=-1, **settings)


def call(box, state, tool, **arguments):
    [result] = box.run([ToolCall(tool, arguments)], state)
    return result.text, result.failed


def servers_running():
    alive = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if child.cmdline()[-1].endswith("mcp_notes.py")]


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("NOTES_LOGIN", TOKEN)
    monkeypatch.setattr("sparring.core.redaction._marked", set())


@slow
@pytest.mark.parametrize("concurrency", [1, 3])
def test_each_episode_has_its_own_process_which_ends_with_it(concurrency):
    replies = []
    played = sparring.play(
        task_of(NOTES, replies, concurrency=concurrency), calling('note("a")', 'note("b")'), episodes=3
    )
    assert replies == ["a b"] * 3
    assert played.results.metrics()["tool_calls"] == 2
    assert servers_running() == []


@slow
def test_a_shared_process_is_one_for_all_episodes():
    replies = []
    task = task_of(f"{NOTES}(shared=true)", replies)
    sparring.play(task, calling('note("a")'), episodes=3)
    assert sorted(replies) == ["a", "a a", "a a a"]
    [process] = servers_running()
    with pytest.raises(Outage, match="is down"):
        call(task.toolbox, None, "crash")
    process.wait(timeout=60)  # its pipes close a moment before it is gone
    box = pickle.loads(pickle.dumps(task.toolbox))
    assert call(box, None, "note", text="b") == call(task.toolbox, None, "note", text="b") == ("b", False)
    processes = servers_running()
    del task, box
    gc.collect()
    assert len(processes) == 2
    assert psutil.wait_procs(processes, timeout=60)[1] == []


@slow
def test_what_the_agent_is_shown(monkeypatch):
    monkeypatch.setenv("GIVEN_KEY", "sk-given-12345")
    monkeypatch.setenv("OTHER_KEY", "sk-other-12345")
    box = Toolbox(f"{NOTES}(env=[GIVEN_KEY])", 200)
    note = box.tools[0]
    assert (note.name, note.description) == ("note", "Add a note, and see them all.")
    assert (note.parameters["properties"]["text"]["type"], note.parameters["required"]) == ("string", ["text"])
    state = box.open({})
    assert servers_running() == []
    for arguments, words in [({"text": ""}, "A note cannot be empty."), ({}, "Field required")]:
        text, failed = call(box, state, "note", **arguments)
        assert failed
        assert words in text
    assert call(box, state, "refuse") == ("Error: Not today.", True)
    assert call(box, state, "picture") == ("A dot:\n[image]", False)
    assert call(box, state, "variable", name="GIVEN_KEY") == ("[GIVEN_KEY]", False)
    assert call(box, state, "variable", name="OTHER_KEY") == ("unset", False)
    assert call(box, state, "note", text="x" * 205) == ("x" * 200 + "\n[cut: 5 more characters]", False)
    crashed = ("Error: The server of this tool has crashed.", True)
    assert call(box, state, "crash") == call(box, state, "note", text="a") == crashed
    box.close(state)


@slow
def test_beside_a_function_and_a_class():
    class Counter:
        def __init__(self):
            self.count = 0

        def tick(self):
            self.count += 1

    def echo(text: str):
        return text

    tools = [echo, f"{NOTES}(only=[note])", Counter]
    task = Task(["Go."], tools=tools, reward=lambda state, reply: state.count + (reply == "a b"))
    assert [tool.name for tool in task.toolbox.tools] == ["echo", "tick", "note"]
    policy = calling('note("a")', "tick()", 'echo("x")', 'note("b")')
    assert sparring.play(task, policy, episodes=2).returns == {"player_0": 2}
    assert servers_running() == []


@slow
def test_a_hang_is_a_forfeit_and_leaves_no_process(tmp_path):
    task = task_of(f"{NOTES}(only=[hang])")

    def policy(view):
        return f'hang("{tmp_path / "pid"}")' if next(first, False) else "Done."

    first = iter([True])
    played = sparring.play(task, policy, episodes=2, timeout=15)
    assert list(played.results["return"]) == [-1, 1]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@slow
def test_processes_are_bounded_and_a_dropped_episode_frees_its_own():
    box = Toolbox(f"{NOTES}(processes=1)", 100)
    first, second = box.open({}), box.open({})
    process = psutil.Process(int(call(box, first, "pid")[0]))
    with pytest.raises(SparringError, match="processes=N"):
        call(box, second, "pid")
    del first
    assert call(box, second, "note", text="a") == ("a", False)
    assert psutil.wait_procs([process], timeout=60)[1] == []
    box.close(second)


@slow
def test_a_busy_process_ends_with_ours(tmp_path):
    code = f"""
import pathlib, threading, time
from sparring.games.messages import ToolCall
from sparring.games.tasks.tools import Toolbox
from sparring.play.config import batches, episode_specs
box, path = Toolbox({NOTES + "(shared=true)"!r}, 100), pathlib.Path({str(tmp_path / "pid")!r})
threading.Thread(target=box.run, args=([ToolCall("hang", {{"path": str(path)}})], None), daemon=True).start()
while not (path.exists() and path.read_text()):
    time.sleep(0.05)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@slow
@pytest.mark.usefixtures("token")
@pytest.mark.parametrize("fault", ["503", "killed"])
def test_a_url_that_goes_down_is_an_outage(fault):
    with serving("mcp_notes.py") as (url, process):
        with pytest.raises(SparringError, match="Cannot connect to mcp:http"):
            Toolbox(f"mcp:{url}/mcp", 100)
        replies = []
        task = task_of(f"mcp:{url}/mcp(api_key_env=NOTES_LOGIN)", replies)
        assert TOKEN not in str(task.as_table())
        sparring.play(task, calling('note("a")'), episodes=2)
        assert replies == ["a", "a a"]
        box, state = task.toolbox, task.toolbox.open({})
        assert call(box, state, "refuse") == ("Error: Not today.", True)
        if fault == "killed":
            process.kill()
            process.wait()
        else:
            call(box, state, "note", text="down")
        with pytest.raises(Outage, match="is down"):
            call(box, state, "note", text="b")
        box.close(state)
        with pytest.raises(Outage, match="Cannot connect"):
            call(box, state, "note", text="b")


@slow
def test_a_run_resumes_from_elsewhere_after_its_project_has_moved(tmp_path, tiny):
    project = tmp_path / "my project"
    project.mkdir()
    shutil.copy(FOLDER / "mcp_notes.py", project)
    (project / "rows.jsonl").write_text('{"prompt": "Go."}\n')
    (project / "task.py").write_text("def reward(reply):\n    return len(reply) % 2\n")
    (project / "task.toml").write_text(
        'data = "rows.jsonl"\nreward = "task.py:reward"\ntools = ["mcp:python mcp_notes.py(only=[note])"]\n'
    )
    settings = ["game=my project/task.toml", f"policy.model={tiny('llama')}", "policy.layers=2"]
    settings += ["policy.max_new_tokens=4", "updates=1", "episodes=8", "evaluate.every=0"]
    done = cli_here("train", "tool-lm", *(f"--set={x}" for x in settings), "--out", project / "run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    moved = project.rename(tmp_path / "moved on")
    done = cli("train", "--resume", moved / "run", "--set", "updates=2", cwd=tmp_path.parent)
    assert done.returncode == 0, done.stderr
    assert len(list(moved.glob("run/steps/*"))) == 2


def note():
    return "mine"


@slow
@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([note, NOTES], r"Two tools are called 'note'.*only="),
        ([NOTES, note], r"Two tools are called 'note'.*only="),
        (f"{NOTES}(only=[notes])", "Did you mean 'note'"),
        ("mcp:python -c 'import nothing_of_the_kind'", "last words were: ModuleNotFoundError"),
        ("mcp:no_such_program", "Cannot connect to mcp:no_such_program.*No such file"),
        ("mcp:", "Give an MCP server's command"),
        ("mcp:python 'server.py", "No closing quotation"),
        ("mcp:python server.py(share=true)", "Did you mean 'shared'"),
        ("mcp:python server.py(processes=0)", "processes: input should be greater than 0"),
        ("mcp:python server.py(env=[NOT_SET_ANYWHERE])", "NOT_SET_ANYWHERE, which is not set"),
        ("mcp:python server.py(api_key_env=HOME)", "is for a URL"),
        ("mcp:python server.py --key sk-given-12345", "holds a secret"),
        ("mcp:{dead}/mcp(api_key_env=sk-raw-12345)", "not values"),
        ("mcp:{login}/mcp", "holds a secret"),
        ("mcp:{dead}/mcp", "Cannot connect"),
    ],
)
def test_refusals(tools, words, monkeypatch):
    monkeypatch.setenv("GIVEN_KEY", "sk-given-12345")
    monkeypatch.setattr("sparring.core.redaction._marked", set())
    with dead_url() as url, pytest.raises(SparringError, match=words) as refusal:
        task_of(tools.format(dead=url, login=url.replace("//", "//me:sk-1@")) if isinstance(tools, str) else tools)
    assert "sk-" not in str(refusal.value.args)


def test_without_the_package_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "sparring.games.tasks.mcp_server", raising=False)
    with pytest.raises(SparringError, match=r"sparring\[mcp\]"):
        task_of(NOTES)


def test_the_paths_in_a_command_are_anchored(tmp_path):
    folder = tmp_path / "a b"
    (folder / "run").mkdir(parents=True)
    (folder / "server.py").touch()
    (folder / "it's.db").touch()
    (folder / "run/python").symlink_to(sys.executable)
    spec = anchored("""mcp:run/python run server.py "it's.db" other.py -v(only=[server.py])""", folder)
    command, _, settings = spec.removeprefix("mcp:").partition("(")
    paths = [str(folder / name) for name in ("run/python", "server.py", "it's.db")]
    assert shlex.split(command) == [paths[0], "run", *paths[1:], "other.py", "-v"]
    assert settings == "only=[server.py])"
    assert anchored(spec, tmp_path) == spec
    assert file_in(spec) == paths[1]
    assert with_file("mcp:node a.js -v", Path("/x y/a.js")) == "mcp:node '/x y/a.js' -v"
    assert file_in("mcp:http://localhost/a.py") is None


@slow
def test_a_task_is_played_in_batches_that_its_processes_allow():
    task = Task(["Go."], lambda: 1, tools=f"{NOTES}(processes=2)")
    specs = episode_specs([(task, {})], 5, 1, 0)
    assert [len(batch) for batch in batches(specs, 100)] == [2, 2, 1]
