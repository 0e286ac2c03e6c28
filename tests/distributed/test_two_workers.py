"""One Ray with two workers serves all of these. Each result is set against that of one process."""

import ipaddress
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import ray
from safetensors.numpy import load_file

import sparring
from sparring import Decision, Interrupted, SparringError
from sparring.distributed import pool
from sparring.distributed.payloads import Serializer
from sparring.play.executor import EXECUTOR, using_workers, without_workers
from tests.api.faulty import FaultyServer
from tests.distributed.helpers import TABLE, assert_rows_alike, assert_runs_alike, model_recipe
from tests.games.test_contracts import GAMES
from tests.helpers import ROOT, run_contents

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two workers")]
NIM, PLAYERS = f"{ROOT}/examples/nim.py:Nim", f"{ROOT}/examples/nim_players.py"


@pytest.fixture(scope="module", autouse=True)
def workers():
    with using_workers(2):
        yield EXECUTOR.get()


@pytest.fixture
def sent(monkeypatch):
    """The size of each payload that goes into the object store, and of each call that goes with a task."""
    sizes, put, task = [], ray.put, Serializer.task
    monkeypatch.setattr(ray, "put", lambda data: sizes.append(len(data)) or put(data))
    monkeypatch.setattr(Serializer, "task", lambda self, call: sizes.append(len(call.data)) or task(self, call))
    return sizes


def tables(played):
    return played.steps.rows(), played.results.rows()


def alone(function, *arguments, **options):
    with without_workers():
        return function(*arguments, **options)


def worker_ids():
    """Plays until both workers have started, and shown their process ids."""

    class Telling:
        def act(self, requests):
            return [Decision(request.view.actions[0], columns={"process": os.getpid()}) for request in requests]

    found = set()
    for _ in range(10_000):
        if len(found := found | set(sparring.play("kuhn", Telling(), episodes=8).steps["process"].tolist())) == 2:
            return found
    raise AssertionError(f"Only {found} played.")


def test_two_other_processes_play_and_nothing_leaves_the_loopback():
    assert os.getpid() not in worker_ids()
    ours = psutil.Process().children(recursive=True)
    sockets = [found for process in ours if "ray" in process.name() + process.exe() for found in _sockets(process)]
    hosts = [ipaddress.ip_address(end.ip) for found in sockets for end in (found.laddr, found.raddr) if end]
    assert hosts
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
    assert not [process for process in ours if any("dashboard.py" in word for word in process.cmdline())]


def _sockets(process):
    return process.net_connections() if process.status() != psutil.STATUS_ZOMBIE else []


@pytest.mark.parametrize(
    ("game", "policies"),
    [
        ("kuhn", ["cfr:20", "random"]),
        ("tic-tac-toe", ["mcts:3"]),
        ("gym:CartPole-v1", ["random"]),
        (NIM, [f"{PLAYERS}:Careless", lambda view: view.actions[-1]]),
    ],
)
def test_play_gives_the_same_rows(answered, game, policies):
    options, counted = {"episodes": 30, "group_size": 3, "at_once": 18, "seed": 5}, []
    played = sparring.play(game, *policies, progress=counted.append, **options)
    assert sum(map(len, answered)) == sum(counted) == 30
    assert tables(played) == tables(alone(sparring.play, game, *policies, **options))


@pytest.mark.parametrize("name", GAMES)
def test_every_game_travels_also_once_it_has_been_played(answered, name):
    game, options = sparring.load_game(name), {"episodes": 2, "max_turns": 12}
    expected = tables(alone(sparring.play, game, "random", **options))
    assert tables(sparring.play(game, "random", **options)) == expected
    assert sum(map(len, answered)) == 2


@pytest.mark.parametrize(
    "command",
    [
        lambda: sparring.arena(NIM, "random", f"{PLAYERS}:perfect", f"{PLAYERS}:Careless", budget=72).results.rows(),
        lambda: sparring.eval(NIM, "random", f"{PLAYERS}:Careless", tasks=6).policies,
        lambda: sparring.population("rrps(rounds=5)", "bot:randbot", episodes=1).results.rows(),
        lambda: sparring.probe("ipd(rounds=3)", "random", episodes=4, max_states=1, updates=0),
    ],
    ids=["arena", "eval", "population", "probe"],
)
def test_the_other_commands_give_the_same(answered, command):
    assert command() == alone(command)
    assert answered


@pytest.mark.parametrize(
    "settings",
    [
        {"evaluate.opponents": ["random"], "evaluate.episodes": 8, "resample": 1},
        {"pool": {"mode": "random", "every": 1, "fixed": ["random"]}},
        {"warm_start": {"teacher": "cfr:20", "updates": 2}},
    ],
    ids=["matches", "pool", "teacher"],
)
def test_training_gives_the_same_rows_metrics_and_weights(tmp_path, answered, settings):
    sparring.train(TABLE, out=tmp_path / "spread", settings=settings)
    assert sum(map(len, answered)) >= 4 * 32
    alone(sparring.train, TABLE, out=tmp_path / "alone", settings=settings)
    assert run_contents(tmp_path / "spread") == run_contents(tmp_path / "alone")


def test_play_on_the_graph_stays_here_and_gives_the_same(tmp_path, answered):
    recipe = TABLE | {"graph": "auto"}
    sparring.train(recipe, out=tmp_path / "spread")
    assert not answered
    alone(sparring.train, recipe, out=tmp_path / "alone")
    assert run_contents(tmp_path / "spread") == run_contents(tmp_path / "alone")


@pytest.mark.parametrize(
    ("policy", "learner"),
    [
        ({}, {}),
        ({"lora_rank": 0}, {}),
        ({"mode": "reason"}, {}),
        ({"mode": "reason", "history": True, "max_new_tokens": 3}, {"estimator": "spo-chain"}),
    ],
    ids=["adapter", "full", "reasoning", "branching"],
)
def test_a_language_model_trains_alike(tiny, tmp_path, answered, policy, learner):
    recipe = model_recipe(tiny(), **policy)
    recipe["learner"] |= learner
    assert sparring.train(recipe, out=tmp_path / "spread").metrics["grad_norm"] > 0
    assert sum(map(len, answered)) >= 3 * 16
    alone(sparring.train, recipe, out=tmp_path / "alone")
    assert_runs_alike(tmp_path / "spread", tmp_path / "alone")


def test_only_weights_that_changed_travel(tiny, tmp_path, sent):
    worker_ids()
    sent.clear()
    trained = sparring.train(model_recipe(folder := tiny("wide-llama")), out=tmp_path)
    [*_, saved] = sorted(tmp_path.rglob("adapter_model.safetensors"))
    adapter = sum(weight.nbytes for weight in load_file(saved).values())
    large = [size for size in sent if size >= adapter]
    assert len(large) == 3  # one for each update, however many workers fetch it
    assert max(large) < 1.1 * adapter < (Path(folder) / "model.safetensors").stat().st_size / 10

    sparring.play("kuhn", trained.policy, episodes=8)  # with the weights of the last update
    sent.clear()
    played = sparring.play("kuhn", trained.policy, episodes=8, seed=1)
    assert 0 < sum(sent) < adapter
    assert_rows_alike(
        played.steps.rows(), alone(sparring.play, "kuhn", trained.policy, episodes=8, seed=1).steps.rows()
    )


def test_weights_that_go_back_to_an_earlier_version_are_set_again(tiny, answered):
    model = sparring.load_policy(model_recipe(tiny(), lora_rank=0)["policy"], sparring.load_game("kuhn"))
    model.start_training(0)
    logprobs = []
    for factor in (1, 4, 1 / 4):
        for weight in model.weights().values():
            weight.detach().mul_(factor)
        logprobs.append(sparring.play("kuhn", model, episodes=4).steps["logprob"].tolist())
    assert sum(map(len, answered)) == 12
    assert logprobs[0] == pytest.approx(logprobs[2], abs=1e-5)
    assert logprobs[0] != pytest.approx(logprobs[1], abs=1e-5)


def test_a_comparison_is_the_same_also_after_ctrl_c(tmp_path, workers, answered):
    def interrupt(row, updates):
        if row["update"] == 2:
            signal.raise_signal(signal.SIGINT)

    options = {"vary": {"learner.estimator": ["mars", "grpo"]}, "seeds": 1}
    with pytest.raises(Interrupted, match="compare --resume"):
        sparring.compare(TABLE, out=tmp_path / "spread", progress=interrupt, **options)
    # A command's own workers end with it. These are shared between tests, and must first let go of their runs.
    ray.get([actor.version.remote() for actor in workers._actors])
    spread = sparring.compare(resume=tmp_path / "spread", seeds=2)
    assert len(answered) >= 2
    expected = alone(sparring.compare, TABLE, out=tmp_path / "alone", **options | {"seeds": 2})
    for ours, theirs in zip(spread.variants, expected.variants, strict=True):
        assert [*map(run_contents, ours.runs)] == [*map(run_contents, theirs.runs)]


def test_an_api_model_stays_here_with_its_key(answered, caplog):
    server = FaultyServer()
    try:
        policy = {"kind": "api", "model": "m", "url": server.url, "cache": False}
        assert sparring.play("kuhn", policy, episodes=2).results.outcomes() == {"finished": 2}
    finally:
        server.close()
    assert not answered
    assert "stay in this process, as an API model" in caplog.text


def test_a_networks_matches_stay_here_and_the_others_are_spread(answered, caplog):
    entrants = [sparring.load_policy("network", sparring.load_game("kuhn")), "random", "cfr:20"]
    rows = sparring.arena("kuhn", *entrants, budget=24).results.rows()
    assert sum(map(len, answered)) == 8  # one pairing of three
    assert "stay in this process, as a small network" in caplog.text
    assert rows == alone(sparring.arena, "kuhn", *entrants, budget=24).results.rows()


def test_what_cannot_be_copied_stays_here(answered, caplog):
    class Counting:
        numbers = (number for number in range(10**6))

        def act(self, requests):
            return [Decision(request.view.actions[0]) for request in requests]

    assert sparring.play("kuhn", Counting(), episodes=4).returns.keys() == {"player_0", "player_1"}
    assert not answered
    assert "Counting cannot be copied" in caplog.text


def test_a_policys_error_comes_home_and_the_workers_go_on(tmp_path):
    class Broken:
        def act(self, requests):
            raise KeyError("lost")

    with pytest.raises(SparringError, match=r"KeyError: 'lost' \(test_two_workers.py, line"):
        sparring.play("kuhn", Broken(), episodes=8)
    with pytest.raises(SparringError, match="mcts plays only OpenSpiel games"):
        sparring.play(NIM, "mcts:2", episodes=8)
    shutil.copy(ROOT / "examples/nim.py", tmp_path)
    assert sparring.play(f"{tmp_path}/nim.py:Nim", "random", episodes=8).results.outcomes() == {"finished": 8}


def test_work_is_not_blamed_for_idle_workers_that_died_together(monkeypatch, caplog):
    monkeypatch.setattr(pool, "_TRIES", 2)
    for process in worker_ids():
        os.kill(process, signal.SIGKILL)
    played = sparring.play("kuhn", "random", episodes=1)
    assert tables(played) == tables(alone(sparring.play, "kuhn", "random", episodes=1))
    assert "A worker was lost" in caplog.text


def test_work_that_kills_its_workers_is_given_up(monkeypatch):
    monkeypatch.setattr(pool, "_TRIES", 2)
    here = os.getpid()
    with pytest.raises(SparringError, match="2 workers in a row died over the same work"):
        sparring.play("kuhn", lambda view: os.getpid() == here or os._exit(1), episodes=1)


def test_a_tasks_fields_come_back_without_a_secret_that_only_the_driver_knows(monkeypatch, answered):
    monkeypatch.setenv("LATE_API_KEY", "sk-0123456789")
    rows = [{"id": f"q{n}", "prompt": f"Q{n}", "note": "sk-0123456789"} for n in range(8)]
    played = sparring.play(sparring.Task(rows, lambda reply: {"said": 1.0}), "random", episodes=8)
    assert answered
    assert {(row["task"], row["task_fields"], row["episode_metrics"]) for row in played.steps.rows()} == {
        (f"q{n}", f'{{"id": "q{n}", "prompt": "Q{n}", "note": "[LATE_API_KEY]"}}', '{"reward/said": 1.0}')
        for n in range(8)
    }
