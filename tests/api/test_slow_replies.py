"""Episodes do not wait for each other's replies."""

import threading
from dataclasses import replace

import sparring
from sparring import Task
from sparring.core.event_loops import result_of
from tests.api.faulty import CARD, fails, first_move, says

PATIENCE = 20  # seconds, which only a failing test waits


class InLockstep:
    def __init__(self, policy):
        self.act, self.name = policy.act, policy.name


def test_a_slow_reply_stalls_no_other_episode_and_the_game_stays_on_the_callers_thread(server):
    others_ended, in_time, ends, threads = threading.Event(), [], [], set()

    def work():
        threads.add(threading.current_thread())

    def reward():
        ends.append(1)
        if len(ends) == 3:
            others_ended.set()
        return 1

    server.otherwise = lambda body: says("work()" if len(body["messages"]) < 5 else "done")
    server.script = [replace(says("work()"), before=lambda: in_time.append(others_ended.wait(PATIENCE)))]
    played = sparring.play(Task(["Go."], reward, [work]), server.policy(), episodes=4)
    assert in_time == [True]
    assert played.steps["episode"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert threads == {threading.current_thread()}


def test_simultaneous_replies_in_any_order_give_the_rows_and_the_cache_keys_of_lockstep(server):
    second_asked_again, game = threading.Event(), "ipd(rounds=2)"

    def late_if_first(body):
        if len(server.bodies) > 4:  # so an episode is in its second round
            second_asked_again.set()
        return first_move(body)

    server.script = [lambda body: replace(first_move(body), before=lambda: second_asked_again.wait(PATIENCE))]
    server.otherwise, policy = late_if_first, server.policy(cache=True)
    independent = sparring.play(game, policy, episodes=2).steps
    lockstep = sparring.play(game, InLockstep(policy), episodes=2).steps
    assert len(server.bodies) == 8
    assert lockstep["cached"].all()
    varying = ("cached", "seconds", "cost")
    assert independent.without(*varying).rows() == lockstep.without(*varying).rows()


def test_a_server_that_recovers_is_asked_again_in_the_same_session(server):
    def ask(submit, count):
        futures = [submit(sparring.Request(view=CARD, agent="a", seed=seed)) for seed in range(count)]
        return [result_of(future).action for future in futures]

    server.script = [first_move] + [fails(500)] * 8
    with server.policy(concurrency=1, max_retries=0).remote_session() as submit:
        assert ask(submit, 1) + ask(submit, 8) + ask(submit, 1) == ["pass", *[None] * 8, "pass"]


def test_some_hangs_do_not_end_a_batch_whose_other_episodes_wait_for_a_reply(server):
    got_through, others_ended, ended = threading.Event(), threading.Event(), []

    def work(task: int):
        while task and not others_ended.wait(0.001):
            pass

    def answer(body):
        task = int(body["messages"][0]["content"])
        if len(body["messages"]) == 1:
            return replace(says(f"work(task={task})"), before=lambda: task == 0 or got_through.wait(PATIENCE))
        got_through.set()
        return replace(says("done"), before=lambda: others_ended.wait(PATIENCE))

    def progress(count):
        ended.append(count)
        if sum(ended) == 5:
            others_ended.set()

    server.otherwise = answer
    task = Task([str(number) for number in range(6)], lambda: 1, [work], concurrency=6, worst_return=-1)
    played = sparring.play(task, server.policy(), episodes=6, timeout=0.5, progress=progress)
    assert played.results.outcomes() == {"finished": 1, "forfeit": 5}
