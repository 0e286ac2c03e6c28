"""Notes in the rules, and the search over them, with a scripted base and reflector."""

import re

import pytest

import sparring
from sparring import SparringError
from sparring.learn.algorithms.online.agent_pro import NoteSearch
from tests.api.faulty import FaultyServer, fails, says
from tests.networks.toys import assert_resumes_exactly

WORTH = [0, 0.8, 0.32, 1.024]  # of stopping at each level


def level_in(text):
    return int(re.search(r"Stop at level (\d)", text)[1])


def obedient(view):
    return "stop" if str(level_in(view.rules)) in view.observation else view.actions[-1]


obedient.pure = True


def version_in(text):
    return int(re.search(r"Write version (\d)", text)[1]) - 1


def in_order(view):
    return f"Stop at level {(2, 1, 3)[version_in(view.observation)]}."


def neighbours(view):
    return f"Stop at level {max(level_in(view.observation) + (-1, 1)[version_in(view.observation)], 0)}."


def recipe(base=obedient, episodes=150, **learner):
    policy = {"kind": "notes", "base": base, "text": "Stop at level 0."}
    table = {"game": "stopping", "policy": policy, "learner": {"kind": "agent-pro", **learner}}
    return table | {"updates": 4, "episodes": episodes, "evaluate": {"every": 1}}


def exact_values(run):
    return [row["value/player_0"] for row in run.history]


@pytest.mark.parametrize("level", range(4))
def test_a_note_is_worth_what_it_says(level):
    policy = {"kind": "notes", "base": obedient, "text": f"Stop at level {level}."}
    assert sparring.exploit("stopping", policy).values["player_0"] == pytest.approx(WORTH[level])


def test_it_descends_into_the_first_gain_and_resumes_exactly(tmp_path):
    run = assert_resumes_exactly(tmp_path, recipe(episodes=300, reflector=in_order, width=3))
    assert exact_values(run) == pytest.approx([0, 0, 0.32, 0.8, 1.024])
    assert [row["depth"] for row in run.history[1:]] == [1, 2, 3, 4]
    assert sparring.load_policy(tmp_path / "moved").text == "Stop at level 3."


def test_with_only_neighbours_it_ends_at_the_local_best(tmp_path):
    run = sparring.train(recipe(reflector=neighbours, width=2), out=tmp_path)
    assert exact_values(run) == pytest.approx([0, 0, 0.8, 0.8, 0.8])
    assert [row["accepted"] for row in run.history[1:3]] == [1, 1]
    assert (run.history[3]["accepted"], run.history[3]["return"]) == (0, pytest.approx(0.32, abs=0.06))


def test_it_backtracks_and_keeps_the_best_of_all_branches():
    values = {"root": 0, "a": 2, "a1": 1, "a2": 2.05, "b": 0, "c": 1, "c1": 3}
    versions = {"root": ["a", "b", "c"], "a": ["a1", "root", "a2"], "c": ["c1"]}
    search, tried = NoteSearch("root", "root"), []
    for _ in range(8):
        text = search.next()
        if search.accepts(text, [values[text]], margin=0.1):
            search.path.append((text, [*versions.get(text, ())]))
        tried.append(f"{text}/{search.best}")
    assert tried == ["root/root", "a/a", "a1/a", "a2/a", "b/a", "c/a", "c1/c1", "c1/c1"]


def test_an_outage_is_no_gain():
    search = NoteSearch("old", "old", [("old", [])], {"old": [1.0, -5.0]})
    assert not search.accepts("new", [1.0, None], margin=0)


PROMPTS = []


def timid_unless_told(view):
    return "bet" if "Bet." in view.rules else "pass"


def coach(view):
    PROMPTS.append(view.observation)
    return "Bet."


def test_among_rivals_a_version_plays_each_seat_against_the_first_notes(tmp_path):
    PROMPTS.clear()
    table = recipe(timid_unless_told, 8, reflector=coach, width=1, shown=1) | {"game": "kuhn", "updates": 2}
    run = sparring.train(table, out=tmp_path)
    assert [(row["return"], row["calls"] > 16) for row in run.history[1:]] == [(0, True), (1, True)]
    assert sparring.load_game("kuhn").start(0).view("player_0").rules[:40] in PROMPTS[0]
    assert "An episode with the return -1:" in PROMPTS[0]
    assert len(set(re.findall(r"(player_\d) saw", PROMPTS[0]))) == 1


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server = FaultyServer()
    yield server
    server.close()


def test_an_api_model_plays_and_reflects(tmp_path, server):
    def answer(body):
        rules, asked = (body["messages"][place]["content"] for place in (0, -1))
        if "Write version" in asked:
            return says("Stop at level 1.")
        return says("[stop]" if f"on level {level_in(rules)}" in asked else "[go]")

    server.otherwise = answer
    table = recipe(f"api:small@{server.url}", 6, width=1) | {"updates": 2, "evaluate": {"every": 0}}
    run = sparring.train(table, out=tmp_path / "run")
    assert sparring.load_policy(run.path).text == "Stop at level 1."
    assert (run.history[1]["calls"], run.history[1]["output_tokens"]) == (7, 70)


def test_a_reflector_that_is_down_is_reported_and_costs_no_run(tmp_path, server, caplog):
    server.otherwise = fails(503)
    table = recipe(episodes=2, reflector=f"api:small@{server.url}(max_retries=0)", width=1) | {"updates": 2}
    assert sparring.train(table, out=tmp_path / "run").policy.text == "Stop at level 0."
    assert "The reflector wrote no notes" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learner": "policy-gradient"}, "go together"),
        ({"policy": "trainable-table"}, "go together"),
        ({"policy": "notes(base=random)"}, "random cannot read notes"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, change, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe() | change, out=tmp_path)


@pytest.mark.slow
def test_the_recipe_runs_on_a_local_model(tiny, tmp_path):
    settings = {"policy.base": f"hf:{tiny()}(max_new_tokens=64)", "updates": 3, "episodes": 2, "evaluate.episodes": 2}
    assert assert_resumes_exactly(tmp_path, "agent-pro", settings).metrics["output_tokens"] > 0
