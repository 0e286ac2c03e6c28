"""An outside agent in `play`, `eval`, `check` and `train`."""

import asyncio
import json
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

import sparring
from sparring import Decision, Outage, SparringError, Steps, Task
from sparring.play import batch
from sparring.play.config import RolloutConfig, episode_specs
from sparring.runs import Run
from tests.helpers import SPARRING, run_contents
from tests.server.helpers import TOOLS, Echo, adder, say, scripted_model, user

WORDS = [{"word": word} for word in "abcd"]
SUMS = [{"prompt": f"{a} + {a + 1}?", "total": str(2 * a + 1)} for a in range(4)]


def shouted(reply, word):
    return reply == word.upper()


def right(reply, total):
    return reply == total


def tool_loop(prompt, client):
    messages = user(prompt)
    while (
        reply := client.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0].message
    ).tool_calls:
        [call] = reply.tool_calls
        total = sum(json.loads(call.function.arguments).values())
        messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": str(total)}]
    return reply.content


def by_word(played, column):
    """A column of the results, in the order of WORDS."""
    return [row.get(column) for row in sorted(played.results.rows(), key=lambda row: row["task"])]


@pytest.fixture(params=["in lockstep", "on their own"])
def echo(request):
    policy = Echo()
    policy.batch_invariant = request.param == "on their own"
    return policy


def test_an_episode_has_its_rows_id_and_fields_on_its_first_call():
    steps = sparring.play(Task([SUMS[1] | {"id": "one"}], right, agent=tool_loop), adder, episodes=1).steps
    assert steps["task"].tolist() == ["one", "one"]
    assert steps["task_fields"].tolist() == ['{"prompt": "1 + 2?", "total": "3", "id": "one"}', None]


def test_each_call_is_a_row_and_the_answer_is_scored():
    played = sparring.play(Task(SUMS, right, agent=tool_loop), adder, episodes=4)
    assert played.returns == {"player_0": 1.0}
    assert played.steps["reward"].tolist() == [0, 1] * 4
    assert played.steps["terminated"].tolist() == [False, True] * 4
    assert sorted(played.steps["action"][1::2]) == ["1", "3", "5", "7"]


def test_all_episodes_calls_are_one_batch_however_long_their_agents_take():
    def agent(word, base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        time.sleep(0.05 * "abcd".index(word))
        return say(client, say(client, word))

    played = sparring.play(Task(WORDS, shouted, agent=agent), policy := Echo(), episodes=4)
    assert played.returns == {"player_0": 1.0}
    assert [len(requests) for requests in policy.batches] == [4, 4]


def test_an_async_agent_with_parallel_calls_gets_each_its_own_reply(echo):
    async def agent(word, client):
        texts = [word + "1", word + "2", word + "1"]
        asked = [client.chat.completions.create(model="m", messages=user(text)) for text in texts]
        responses = await asyncio.gather(*asked)
        assert len({response.id for response in responses}) == 3
        return [response.choices[0].message.content for response in responses] == [text.upper() for text in texts]

    played = sparring.play(Task(WORDS, agent=agent), echo, episodes=4)
    assert played.returns == {"player_0": 1.0}
    assert len(played.steps) == len({request.seed for requests in echo.batches for request in requests}) == 12
    assert all(row["action"] == row["observation"].upper() for row in played.steps.rows())


def test_no_more_agents_run_at_once_than_it_allows(echo):
    running, most = [], []

    def agent(word, client):
        running.append(word)
        reply = say(client, word)
        most.append(len(running))
        running.remove(word)
        return reply

    played = sparring.play(Task(WORDS, shouted, agent=agent, agent_concurrency=2), echo, episodes=8, group_size=4)
    assert played.returns == {"player_0": 1.0}
    assert max(most) <= 2


def test_agents_that_share_a_lock_do_not_deadlock_the_batch(monkeypatch):
    monkeypatch.setattr(batch, "_PATIENCE", 0.1)
    lock = threading.Lock()

    def agent(word, client):
        with lock:
            return say(client, say(client, word))

    assert sparring.play(Task(WORDS, shouted, agent=agent), Echo(), episodes=4, timeout=60).returns == {"player_0": 1}


@pytest.mark.parametrize("by_hand", [False, True], ids=["the client's retry", "the agent's own"])
def test_a_request_that_timed_out_and_is_sent_again_is_one_row(by_hand):
    timed_out = threading.Event()

    class Slow(Echo):
        def act(self, requests):
            assert timed_out.wait(60)
            return super().act(requests)

    class Impatient(httpx.HTTPTransport):
        def handle_request(self, request):
            request.extensions["timeout"]["read"] = 60 if timed_out.is_set() else 0.3
            try:
                return super().handle_request(request)
            finally:
                timed_out.set()

    def agent(word, base_url):
        http = httpx.Client(transport=Impatient())
        for attempt in range(2):
            headers = {} if by_hand else {"x-stainless-retry-count": str(attempt)}
            try:
                answer = http.post(
                    f"{base_url}/chat/completions", json={"model": "m", "messages": user(word)}, headers=headers
                )
            except httpx.ReadTimeout:
                continue
            return answer.json()["choices"][0]["message"]["content"]
        return None

    class SlowToo(Slow):
        def act(self, requests):
            decisions = super().act(requests)
            time.sleep(0.2)  # the server hears of the hang-up
            return decisions

    played = sparring.play(Task(WORDS, shouted, agent=agent), SlowToo(), episodes=1)
    assert (len(played.steps), played.returns) == (1, {"player_0": 1.0})


def test_asking_again_after_a_reply_is_a_new_sample_unless_the_client_says_that_it_is_a_retry():
    def agent(client):
        first, second = say(client, "?"), say(client, "?")
        return first != second == say(client, "?", extra_headers={"x-stainless-retry-count": "1"})

    class Seeds:
        def act(self, requests):
            return [Decision(str(request.seed)) for request in requests]

    played = sparring.play(Task(WORDS, agent=agent), Seeds(), episodes=1)
    assert (len(played.steps), played.returns) == (2, {"player_0": 1.0})


def test_a_rewritten_history_is_rendered_as_it_stands_and_a_branch_keeps_its_tokens(tiny):
    def agent(client):
        def ask(*texts):
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
            return client.chat.completions.create(model="m", messages=messages).choices[0].message.content

        first = ask("A")
        ask("A", first, "B")
        ask("A", "a summary", "B")
        ask("A", first, "C")
        return 1

    policy, sampler = scripted_model(tiny(), "the cards")
    rows = sparring.play(Task(WORDS, agent=agent), policy, episodes=1).steps.rows()
    tokenizer, start = policy._renderer.tokenizer, rows[0]["prompt_tokens"] + rows[0]["tokens"]
    assert [row["prompt_tokens"] for row in rows] == sampler.prompts
    assert rows[0]["tokens"][:-1] != tokenizer.encode("the cards")
    assert [row["prompt_tokens"][: len(start)] == start for row in rows[1:]] == [True, False, True]
    texts = ["A", "a summary", "B"]
    chat = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    assert tokenizer.decode(rows[2]["prompt_tokens"]) == tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    assert tokenizer.decode(rows[3]["prompt_tokens"]).count("user\nB") == 0


def test_a_cut_or_malformed_reply_reaches_the_agent_and_is_invalid_unless_it_asked_for_the_cut(tiny):
    def agent(client):
        replies = [say(client, "?", max_tokens=2), say(client, "?"), say(client, "?", tools=TOOLS)]
        with pytest.raises(openai.BadRequestError, match="context"):
            say(client, "word " * 400)
        return replies == ["a", "a long r", "add(1,"]

    policy, _ = scripted_model(tiny(), "a long reply", "a long reply", "add(1,", max_new_tokens=8, max_context=400)
    played = sparring.play(Task(WORDS, agent=agent), policy, episodes=1)
    assert played.returns == {"player_0": 1.0}
    assert played.steps["invalid"].tolist() == [False, True, True]


def solve_and_review(word, client, reward_call):
    draft = client.chat.completions.create(model="solver", messages=user(word))
    say(client, "review", "critic")
    answer = say(client, word, "solver")
    reward_call(draft, 0.25)
    return answer


def test_roles_share_the_episode_s_reward_and_a_call_s_reward_is_its_own():
    def strict(role):
        return -0.5 * (role == "critic")

    task = Task(WORDS, shouted, agent=solve_and_review, roles=["solver", "critic"], turn_reward=strict)
    played = sparring.play(task, Echo(), lambda view: "fine", episodes=1)
    assert [(row["agent"], row["reward"]) for row in played.steps.rows()] == [
        ("solver", 0.25),
        ("critic", 0.5),
        ("solver", 1.0),
    ]
    assert played.steps["action"][1] == "fine"
    assert played.returns == {"solver": 1.25, "critic": 0.5}
    with pytest.raises(SparringError, match="Unknown role 'critic'"):
        sparring.play(Task(WORDS, shouted, agent=solve_and_review, roles=["solver", "judge2"]), Echo(), episodes=1)


def test_a_judge_and_a_group_s_reward_see_the_answer():
    def agent(word, client):
        return f"{say(client, word)}!"

    def judge(view):
        return "pass" if "!" in view.observation.splitlines()[-1] else "fail"

    def loud(reply):
        return [text.endswith("!") * 2 for text in reply]

    task = Task(WORDS, agent=agent, judge=judge, rubric="Loud?", group_reward=loud)
    assert sparring.play(task, Echo(), episodes=4, group_size=2).returns == {"player_0": 3.0}


def crash(client):
    raise KeyError("lost")


def exits(client):
    sys.exit(0)


def outage(client):
    raise Outage("The database is down.")


def spin(client):
    while True:
        time.sleep(0.01)


def query(client):
    sqlite3.connect(":memory:").execute(
        "WITH RECURSIVE x(n) AS (SELECT 1 UNION ALL SELECT 1 FROM x) SELECT max(n) FROM x"
    )


def chatter(client):
    while True:
        say(client, "more")


@pytest.mark.parametrize(
    ("trouble", "after_a_reply", "outcome", "cause"),
    [
        (crash, False, "failed", "The agent raised KeyError: 'lost' (test_agents.py, line"),
        (crash, True, "forfeit", "The agent raised KeyError: 'lost' (test_agents.py, line"),
        (exits, True, "forfeit", "SystemExit"),
        (outage, True, "failed", "The database is down."),
        (spin, False, "failed", "did not answer within 2 s"),
        (query, True, "forfeit", "in query"),
        (chatter, True, "forfeit", "more than 5 calls"),
        (lambda client: "B", False, "failed", "without a call"),
    ],
)
def test_trouble_costs_only_its_own_episode(echo, trouble, after_a_reply, outcome, cause):
    threads = []

    def agent(word, client):
        threads.append(threading.current_thread())
        reply = say(client, word) if word != "b" or after_a_reply else None
        return trouble(client) if word == "b" else reply

    sparring.play(Task(WORDS, shouted, agent=lambda client: say(client, "?")), Echo(), episodes=1)  # imports the client
    timeout = 2 if trouble in (spin, query) else 60
    played = sparring.play(Task(WORDS, shouted, agent=agent, turns=5), echo, episodes=4, timeout=timeout)
    assert by_word(played, "outcome") == ["finished", outcome, "finished", "finished"]
    assert by_word(played, "return") == [1, 0 if outcome == "forfeit" else None, 1, 1]
    assert cause in by_word(played, "reason")[1]
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_a_crash_that_drops_a_parallel_call_is_still_a_forfeit_but_a_client_s_timeout_is_not():
    dropped = threading.Semaphore(0)

    class Slow(Echo):
        def act(self, requests):
            for request in requests:
                assert request.view.observation != "slow" or dropped.acquire(timeout=60)
            return super().act(requests)

    def agent(word, client):
        reply = say(client, word)
        try:
            if word in "bc":
                say(client.with_options(timeout=0.3, max_retries=0), "slow")
        except openai.APITimeoutError:
            time.sleep(0.1)  # the server hears of the hang-up
            dropped.release()
            if word == "c":
                raise
        return int(reply) if word == "b" else reply

    played = sparring.play(Task(WORDS, shouted, agent=agent), Slow(), episodes=4)
    assert by_word(played, "outcome") == ["finished", "forfeit", "failed", "finished"]


def test_stalling_escapes_no_loss():
    def agent(word, client):
        say(client, word)
        return chatter(client) if word == "b" else {"cost": -1}

    own = sparring.play(Task(WORDS, agent=agent, weights={"cost": 2, "calls": 3}), Echo(), episodes=4, max_turns=3)
    assert by_word(own, "return") == [-2] * 4
    scored = sparring.play(Task(WORDS, lambda reply: -1 - (not reply), agent=agent), Echo(), episodes=4, max_turns=3)
    assert (by_word(scored, "outcome")[1], by_word(scored, "return")) == ("truncated", [-1, -2, -1, -1])


def test_an_async_agent_that_blocks_the_loop_forfeits_alone():
    async def agent(word, client):
        async with client:
            response = await client.chat.completions.create(model="m", messages=user(word))
        if word == "b" and blocks:
            spin(client)
        await asyncio.sleep(0.2)
        return response.choices[0].message.content

    task, blocks = Task(WORDS, shouted, agent=agent, safe_to_repeat=False), False
    assert sparring.play(task, Echo(), episodes=4).returns == {"player_0": 1}
    blocks = True
    specs = episode_specs([(task, {"player_0": ("echo", Echo())})], 4, 1, 0)
    episodes = sorted(
        batch.play_batch(RolloutConfig(timeout=2), specs, int, forkable=False), key=lambda x: x.about["task"]
    )
    assert [episode.outcome == "forfeit" for episode in episodes] == [False, True, False, False]
    assert "test_agents.py" in episodes[1].reason
    blocks = False
    assert sparring.play(task, Echo(), episodes=4).returns == {"player_0": 1}


def test_an_agent_s_own_clients_pass_no_proxy_and_leave_no_socket_open(monkeypatch):
    clients = []

    def agent(prompt, base_url, api_key):
        clients.append(openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0))
        return clients[-1].chat.completions.create(model="m", messages=prompt).choices[0].message.content == "HI"

    with socket.socket() as proxy:  # it does not listen, so it would refuse
        proxy.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        played = sparring.play(Task([{"prompt": user("hi")}], agent=agent), Echo(), episodes=4)
    assert played.returns == {"player_0": 1}
    port = clients[0].base_url.port
    assert not [x for x in psutil.Process().net_connections() if x.raddr and x.raddr.port == port]


def test_an_outage_of_the_model_fails_the_episode_whatever_the_agent_makes_of_it():
    class Flaky(Echo):
        def act(self, requests):
            return [Decision(None, error="Down.") if x.action == "B" else x for x in super().act(requests)]

    def agent(word, client):
        try:
            return say(client, word)
        except openai.APIError:
            return word.upper()

    assert by_word(sparring.play(Task(WORDS, shouted, agent=agent), Flaky(), episodes=4), "return") == [1, None, 1, 1]


def test_an_address_serves_one_episode_and_none_after_its_end():
    addresses, responses, both = {}, {}, threading.Barrier(2)

    def agent(word, client, base_url):
        addresses[word], responses[word] = base_url, client.chat.completions.create(model="m", messages=user(word))
        both.wait(60)
        [other] = [response for key, response in responses.items() if key != word]
        guessed = base_url[:-4] + ("0" if base_url[-4] != "0" else "1") + "/v1"
        tries = [
            httpx.post(f"{base_url}/rewards", json={"id": other.id, "reward": 100}),
            httpx.post(f"{guessed}/chat/completions", json={"model": "m", "messages": user("?")}),
            httpx.post(f"{base_url}/rewards", json={"id": responses[word].id, "reward": 2}),
        ]
        return [answer.status_code for answer in tries] == [404, 410, 200]

    played = sparring.play(Task(WORDS, agent=agent), Echo(), episodes=2)
    assert played.steps["reward"].tolist() == [3, 3]

    def late(word, client):
        with pytest.raises(openai.APIStatusError, match="episode that has ended"):
            say(client.copy(base_url=next(iter(addresses.values()))), "late")
        return say(client, word)

    later = sparring.play(Task(WORDS, shouted, agent=late), Echo(), episodes=2)
    assert (len(later.steps), later.returns) == (2, {"player_0": 1.0})


def test_a_call_that_is_still_waiting_at_the_end_is_refused():
    pool, left = ThreadPoolExecutor(1), []

    def agent(word, client):
        reply = say(client, word)
        left.append(pool.submit(chatter, client))
        return reply

    assert sparring.play(Task(WORDS, shouted, agent=agent), Echo(), episodes=1).returns == {"player_0": 1.0}
    assert left[0].exception(60).status_code == 410


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
word, prompt = sys.argv[1], sys.stdin.read()
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": prompt}]}).encode()
reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
assert os.environ["OPENAI_API_KEY"] != "the-real-key"
if word == "b":
    sys.exit("It broke.")
if word == "c":
    sys.exit(75)
if word == "d":
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    open(sys.argv[2], "w").write(f"{os.getpid()} {child.pid}")
    time.sleep(600)
print(reply["choices"][0]["message"]["content"])
"""


@pytest.mark.slow
def test_a_program_as_the_agent(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-real-key")
    (tmp_path / "my agent.py").write_text(PROGRAM)
    (tmp_path / "rows.csv").write_text("word\na; echo\nb\nc\nd\n")
    (tmp_path / "reward.py").write_text("def f(reply, word): return reply == f'SAY {word.upper()}'")
    command = f"{sys.executable} 'my agent.py' {{word}} {tmp_path}/pids"
    settings = {"data": "rows.csv", "prompt": "Say {word}", "reward": "reward.py:f", "agent_command": command}
    (tmp_path / "task.toml").write_text("".join(f"{key} = {json.dumps(x)}\n" for key, x in settings.items()))
    played = sparring.play(str(tmp_path / "task.toml"), Echo(), episodes=4, timeout=5)
    assert by_word(played, "outcome") == ["finished", "forfeit", "failed", "forfeit"]
    assert by_word(played, "return") == [1, 0, None, 0]
    assert by_word(played, "reason")[1] == "The agent ended with the status 1. It broke."
    processes = [
        psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split() if psutil.pid_exists(int(pid))
    ]
    _, alive = psutil.wait_procs(processes, 2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.slow
def test_a_program_gets_no_field_that_it_does_not_name_and_ends_with_the_command(tmp_path):
    code = "import os, sys, time; open('new', 'w').write(f'{os.getpid()}{sys.stdin.read()}'); os.rename('new', 'pid')"
    (tmp_path / "agent.py").write_text(f"{code}; time.sleep(600)")
    (tmp_path / "rows.csv").write_text("word,answer\na,secret\n")
    (tmp_path / "task.toml").write_text('data = "rows.csv"\nagent_command = "python agent.py {other}"')
    with subprocess.Popen([*SPARRING, "play", "task.toml", "random", "--episodes", "1"], cwd=tmp_path) as command:
        while not (tmp_path / "pid").exists():
            assert command.poll() is None
            time.sleep(0.05)
        program = psutil.Process(int((tmp_path / "pid").read_text()))
        command.terminate()
    assert all(x.status() == psutil.STATUS_ZOMBIE for x in psutil.wait_procs([program], 5)[1])


def test_a_program_s_last_line_is_its_own_reward():
    code = PROGRAM + "print(json.dumps(dict(right=1, brief=0.5)))"
    task = Task(["x"], agent_command=[sys.executable, "-c", code, "a"], weights={"brief": 2})
    assert sparring.play(task, Echo(), episodes=1).returns == {"player_0": 2.0}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"agent": lambda word: word}, "must ask for `base_url` or `client`"),
        ({"agent": lambda client, wrod: wrod}, "Did you mean 'word'"),
        ({"agent": lambda client, prompt: prompt}, "The setting `prompt` names the field"),
        ({"agent": crash, "tools": [len]}, "`tools` would have no effect"),
        ({"agent": crash, "agent_command": "true"}, "not both"),
        ({"agent": crash, "roles": ["a", "a"]}, "different names"),
        ({"agent_command": "no-such-program x"}, "there is no program 'no-such-program'"),
        ({"agent_command": "true {wrod}"}, "Did you mean 'word'"),
        ({"roles": ["a"]}, "for your own `agent`"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, cause):
    with pytest.raises(SparringError, match=cause):
        Task(WORDS, shouted, **settings)


def test_an_answer_is_never_taken_for_a_reward():
    with pytest.raises(SparringError, match=r"The agent gave '42' .* The task has no `reward`"):
        sparring.play(Task(WORDS, agent=lambda client: say(client, "42")), Echo(), episodes=2)


def test_check_runs_the_agent():
    def two_models(word, client):
        say(client, word, "small", temperature=0)
        return 1 / (word != "b") and say(client, word, "large")

    checked = sparring.check(Task(WORDS, shouted, agent=two_models), episodes=4, policy=Echo())
    assert checked.problems == []
    for said in (
        "models large, small",
        "temperature",
        "1 of 4 episodes broke down after a reply: The agent raised Zero",
    ):
        assert any(said in note for note in checked.notes)
    [problem] = sparring.check(Task(WORDS, shouted, agent=crash), episodes=4).problems
    assert "KeyError: 'lost' (test_agents.py" in problem.message
    assert sparring.check(Task(WORDS, shouted, agent=lambda client: int(say(client, "x"))), policy=Echo()).problems


def test_eval_against_an_api_model_and_sft_on_its_calls(tiny, tmp_path):
    task = Task(SUMS, right, agent=tool_loop)
    with sparring.serve(adder, port=0) as url:
        evaluated = sparring.eval(task, f"api:teacher@{url}", lambda view: "3", out=tmp_path / "calls.parquet")
    assert [score.mean_return.mean for score in evaluated.policies] == [1, 0.25]

    from sparring.learn.algorithms.common.demonstrations import teacher_forced

    steps = Steps.read(tmp_path / "calls.parquet")
    policy, sampler = scripted_model(tiny(), "add(b=1, a=0)", "1")
    forced = teacher_forced(policy, steps.take((steps["task"] == "train-1") & (steps["policy"] == "teacher")), [task])
    sparring.play(Task(SUMS[:1], right, agent=tool_loop), policy, episodes=1)
    decode = policy._renderer.tokenizer.decode
    assert [decode(row["prompt_tokens"]) for row in forced.rows()] == [*map(decode, sampler.prompts)]


def two_roles(word, client):
    draft = say(client, word, "solver")
    return {"long": len(draft), "short": -len(say(client, draft or "?", "critic"))}


def recipe(model, **settings):
    game = Task(WORDS, agent=two_roles, roles=["solver", "critic"])
    policy = {"kind": "hf", "model": model, "max_new_tokens": 6}
    learner = {"estimator": "grpo", "learning_rate": 1e-2}
    short = {"updates": 2, "episodes": 8, "group_size": 4, "evaluate": {"every": 0, "hold_out": 0}}
    return {"game": game, "policy": policy, "learner": learner, **short, **settings}


@pytest.mark.parametrize(
    ("roles", "trained"),
    [
        ({}, {"solver": "learner", "critic": "learner"}),
        ({"critic": {}}, {"solver": "learner", "critic": "critic"}),
        ({"critic": {"train": False}}, {"solver": "learner"}),
    ],
    ids=["together", "apart", "one frozen"],
)
def test_roles_are_trained_together_or_apart(tiny, tmp_path, roles, trained):
    sparring.train(recipe(tiny(), roles=roles), out=tmp_path / "run")
    run = Run(tmp_path / "run")
    rows = Steps.read(max((tmp_path / "run/steps").iterdir())).rows()
    assert {row["agent"]: row["policy"] for row in rows if row["trained"]} == trained
    gaps = [value for row in run.metrics() for key, value in row.items() if key.endswith("ratio_gap")]
    assert len(gaps) == 2 * len(set(trained.values()))
    assert max(gaps) < 1e-4


def test_a_resumed_run_is_the_unbroken_one(tiny, tmp_path):
    sparring.train(recipe(tiny(), updates=3), out=tmp_path / "whole")
    sparring.train(recipe(tiny(), updates=1), out=tmp_path / "parts")
    sparring.train(resume=tmp_path / "parts", settings={"updates": 3})
    whole, parts = (run_contents(tmp_path / name) for name in ("whole", "parts"))
    assert (whole["metrics"], whole["steps"]) == (parts["metrics"], parts["steps"])
    assert whole["weights"].items() <= parts["weights"].items()


@pytest.mark.parametrize("estimator", ["spo-chain", "spo-tree"])
def test_an_estimator_that_branches_is_refused_before_anything_is_played(tiny, tmp_path, estimator):
    settings = {"learner.estimator": estimator, "game": Task(WORDS, agent=crash, safe_to_repeat=True)}
    with pytest.raises(SparringError, match="is a program that cannot be copied"):
        sparring.train(recipe(tiny()), settings=settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
