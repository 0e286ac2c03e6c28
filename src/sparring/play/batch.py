"""The episode loop: plays one batch of episodes to their ends, in this process.

A model in this process gets its requests in fixed batches, one for each step, since its rounding depends on them and
exact resume on that. Where every policy is remote or scripted, each episode advances on its own instead. The episodes
come out the same either way: each draw has a seed of its own, and an episode records its decisions in a fixed order.

Outside agents run on threads of their own, and an episode is advanced only once its agent has made a call or ended.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from queue import SimpleQueue

from sparring.core.errors import CRASH, Fatal, Outage, SparringError, crashes_ignored, extras_explained
from sparring.core.event_loops import next_item
from sparring.core.interruption import check_interrupted
from sparring.core.user_code import user_code
from sparring.games.base import GameInfo
from sparring.play.config import EpisodeSpec, RolloutConfig, policies_of
from sparring.play.episode import PAUSED, Episode
from sparring.play.executor import Progress
from sparring.play.timeout import TimedCall, Timeout, Work, is_self_contained, timed
from sparring.policies.base import Decision, HasPrompts, Policy, PolicyInfo, Request
from sparring.policies.dispatch import decide, is_remote

_STUCK_AT_FIRST = 5  # groups, after which no more are waited for
_MOST_THREADS = 256  # beyond so many, independent episodes share threads
_PATIENCE = 5.0  # seconds without news, after which a batch goes on without the outside agents that are still busy


def play_batch(
    rollout_config: RolloutConfig, specs: Sequence[EpisodeSpec], progress: Progress, *, forkable: bool
) -> list[Episode]:
    """The ended episodes, in the order of their specs."""
    policies = [PolicyInfo(policy) for policy in policies_of(specs)]
    games = {id(spec.game): GameInfo(spec.game) for spec in specs}.values()
    outside = any(game.outside_agent for game in games)
    can_overlap = outside or any(policy.remote for policy in policies) or any(game.concurrency > 1 for game in games)
    independent = can_overlap and not any(policy.needs_fixed_batches for policy in policies)
    batch = partial(_IndependentBatch if independent else _LockstepBatch, seconds=rollout_config.timeout)
    if not outside:
        return batch([Episode(spec, rollout_config, forkable=forkable) for spec in specs]).play(progress)
    with extras_explained():
        from sparring.play.agent_episode import AgentEpisode
        from sparring.play.agent_process import programs_end_with_us

    kinds = [AgentEpisode if GameInfo(spec.game).outside_agent else Episode for spec in specs]
    episodes = [kind(spec, rollout_config, forkable=forkable) for kind, spec in zip(kinds, specs, strict=True)]
    with user_code("Your agent"), programs_end_with_us():
        return batch(episodes).play(progress)


def score_group(group: Sequence[Episode]) -> None:
    """Pay ended episodes of one group by their game's `score_group`. Only those that make it raise bear the crash."""
    group = [episode for episode in group if not episode.fault and not episode.failed]
    if not group or not (score := group[0].game.score_group):
        return

    def crashes_alone(episode: Episode) -> bool:
        with crashes_ignored():
            list(score([episode.state]))
            return False
        return True

    try:
        outcomes = list(score([episode.state for episode in group]))
    except CRASH as error:
        culprits = [] if isinstance(error, Outage | Fatal) else [episode for episode in group if crashes_alone(episode)]
        for episode in culprits or group:
            episode.crashed(error)
        score_group(group)
        return
    if len(outcomes) != len(group):
        raise SparringError(f"score_group gave {len(outcomes)} outcomes for {len(group)} episodes.")
    for episode, outcome in zip(group, outcomes, strict=True):
        episode.guarded(partial(episode.pay, outcome))


class _LockstepBatch:
    """All episodes take a step, and then each policy gets all its requests in one call.

    An episode is named by its index, since one that gets stuck is replaced by a copy.
    """

    def __init__(self, episodes: list[Episode], seconds: float) -> None:
        self._episodes = episodes
        specs = [episode.spec for episode in episodes]
        self._policies = {id(policy): timed(policy, seconds) for policy in policies_of(specs)}
        self._concurrency = min(len(episodes), max(episode.game.concurrency for episode in episodes))
        self._threads = [index % episode.game.concurrency for index, episode in enumerate(episodes)]
        ours = all(map(is_self_contained, {id(spec.game): spec.game for spec in specs}.values()))
        self._timeout = Timeout(0 if ours else seconds, self._concurrency)
        self._unstarted = deque(range(len(episodes)))
        agents = [agent for episode in episodes if (agent := episode.game.outside_agent)]
        self._room = min((agent.concurrency for agent in agents), default=len(episodes))  # for episodes in progress
        self._late: set[int] = set()

    def play(self, progress: Progress) -> list[Episode]:
        episodes = self._episodes
        with closing(self._timeout):
            try:
                self._play_to_end(progress)
                self._in_game((group, partial(score_group, [episodes[i] for i in group])) for group in self._groups())
            finally:
                self._in_game(([i], episode.close) for i, episode in enumerate(episodes) if episode.needs_closing)
        for episode in episodes:
            if episode.last_views and not episode.failed:
                _show_the_end(episode)
        return episodes

    def _play_to_end(self, progress: Progress) -> None:
        episodes, live = self._episodes, list[int]()
        while live or self._unstarted:
            check_interrupted()
            started = [self._unstarted.popleft() for _ in range(min(self._room - len(live), len(self._unstarted)))]
            self._advance_all(started)
            # An outside agent that has only just been started has yet to make its first call.
            going_on = self._ready(live + [index for index in started if episodes[index].ready])
            self._advance_all(going_on)
            before, live = len(live) + len(started), [index for index in live + started if not episodes[index].outcome]
            progress(before - len(live))
            asked = [(episodes[index], request) for index in live for request in episodes[index].requests()]
            policies = [self._policies[id(episode.spec.policy_of(request.agent))] for episode, request in asked]
            decisions = decide(policies, [request for _, request in asked])
            for (episode, request), decision in zip(asked, decisions, strict=True):
                episode.record(request, decision)

    def _ready(self, live: list[int]) -> list[int]:
        """The episodes that can be advanced. Outside agents are waited for, so that the batches are always the same.

        But not for ever: one may be slow, or be waiting for a lock that another holds until it has its reply.
        """
        busy = {ready: index for index in live if (ready := self._episodes[index].ready)}
        if not busy:
            return live
        while busy := {ready: index for ready, index in busy.items() if not ready.done()}:
            check_interrupted()
            some_ready = len(busy) < len(live)
            if some_ready and self._late.issuperset(busy.values()):
                break
            if not futures.wait(busy, _PATIENCE, futures.FIRST_COMPLETED).done and some_ready:
                break
        self._late = set(busy.values())
        return [index for index in live if index not in self._late]

    def _advance_all(self, indices: list[int]) -> None:
        """An episode that gets stuck and has not ended is advanced once more, which is its forfeit."""
        while indices:
            stuck = self._in_game(([index], self._episodes[index].advance) for index in indices)
            indices = [index for index in stuck if not self._episodes[index].outcome]

    def _in_game(self, work: Iterable[tuple[list[int], Work]]) -> list[int]:
        """Do each piece of work. If one gets stuck, the episodes that it names are abandoned, and returned."""
        episodes, pieces, stuck = self._episodes, list(work), []
        with closing(self._timeout.run((self._threads[indices[0]], call) for indices, call in pieces)) as given_up:
            for number, cause in given_up:
                indices, _ = pieces[number]
                for index in indices:
                    episodes[index] = episodes[index].abandoned(cause)
                stuck += indices
                if not self._timeout.progressed:
                    self._stop_if_hopeless(stuck, cause)
        return stuck

    def _stop_if_hopeless(self, stuck: Iterable[int], cause: str) -> None:
        """Raise if several groups are stuck, and no episode has ended well."""
        episodes = self._episodes
        if len({episodes[index].spec.group for index in stuck}) < _STUCK_AT_FIRST:
            return
        if all(episode.outcome in (None, "failed") or episode.fault for episode in episodes):
            for episode in episodes:
                episode.needs_closing = False  # or closing each might wait as long
            raise SparringError(f"Every episode so far is stuck: {cause}")

    def _groups(self) -> Iterable[list[int]]:
        """The groups of the games that score a whole group at once."""
        groups: dict[Hashable, list[int]] = {}
        for index, episode in enumerate(self._episodes):
            if episode.game.score_group and episode.outcome not in ("failed", PAUSED):
                groups.setdefault((episode.spec.group, episode.spec.group_seed), []).append(index)
        return groups.values()


class _IndependentBatch(_LockstepBatch):
    """Each episode goes on as soon as its own step or its own decisions are done.

    Other threads only queue events, which the caller's thread runs one by one. So a scripted policy, and a game without
    `concurrency`, are still called one call at a time, and from the same thread as in lockstep.
    """

    def __init__(self, episodes: list[Episode], seconds: float) -> None:
        super().__init__(episodes, seconds)
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._scripted: list[tuple[Policy, Request, Future[Decision]]] = []  # the requests yet to be asked
        self._stuck: list[int] = []
        self._furthest = -1  # the most rows after which a step has ended in time
        self._pool = self._timeout.threads if self._concurrency > 1 else None
        self._live = len(episodes)
        # An episode stays on its thread, so one that shared it with a slow episode would have to wait.
        for index, episode in enumerate(episodes):
            if episode.game.concurrency >= self._concurrency > 1:
                self._threads[index] = index % max(_MOST_THREADS, self._concurrency)

    def _play_to_end(self, progress: Progress) -> None:
        with ExitStack() as stack:
            self._sessions = {
                key: stack.enter_context(policy.remote_session())
                for key, policy in self._policies.items()
                if is_remote(policy)
            }
            if self._pool:
                stack.enter_context(user_code("Your code"))
                stack.callback(self._pool.cancel)
            for _ in range(min(self._room, len(self._unstarted))):
                self._advance(self._unstarted.popleft())
            while self._live:
                before = self._live
                for _ in range(max(1, self._events.qsize())):
                    event = next_item(self._events)
                    event()
                self._ask_scripted()
                progress(before - self._live)

    def _advance(self, index: int) -> None:
        """Start the episode's next step, or queue it for this thread."""
        pool, ready = self._pool, self._episodes[index].ready
        if ready and not ready.done():
            ready.add_done_callback(lambda _: self._events.put(partial(self._advance, index)))
            return
        if pool is None:
            self._events.put(partial(self._advance_here, index))
            return

        def done(call: TimedCall) -> None:
            self._events.put(lambda: self._after_advance(index, pool.verdict(call)))

        pool.submit(self._threads[index], self._episodes[index].advance, done)

    def _advance_here(self, index: int) -> None:
        given_up = dict(self._timeout.run([(0, self._episodes[index].advance)]))
        self._after_advance(index, given_up.get(0))

    def _after_advance(self, index: int, stuck: str | None) -> None:
        episodes = self._episodes
        if stuck:
            episodes[index] = episodes[index].abandoned(stuck)
            self._stuck.append(index)
            if self._furthest < len(episodes[index].rows):  # none has got past this point
                self._stop_if_hopeless(self._stuck, stuck)
        elif not episodes[index].fault:
            self._furthest = max(self._furthest, len(episodes[index].rows))
        if episodes[index].outcome:
            self._live -= 1
            if self._unstarted:
                self._advance(self._unstarted.popleft())
        elif stuck:
            self._advance(index)  # which is its forfeit
        else:
            asked = [(request, self._ask(episodes[index], request)) for request in episodes[index].requests()]
            self._record_when_answered(index, asked)

    def _ask(self, episode: Episode, request: Request) -> Future[Decision]:
        key = id(episode.spec.policy_of(request.agent))
        if key in self._sessions:
            return self._sessions[key](request)
        future: Future[Decision] = Future()
        self._scripted.append((self._policies[key], request, future))
        return future

    def _ask_scripted(self) -> None:
        """Ask the policies in this process, each once for all its requests that are ready."""
        if self._scripted:
            policies, requests, answers = zip(*self._scripted, strict=True)
            self._scripted = []
            for future, decision in zip(answers, decide(policies, requests), strict=True):
                future.set_result(decision)

    def _record_when_answered(self, index: int, asked: list[tuple[Request, Future[Decision]]]) -> None:
        for _, future in asked:
            if not future.done():
                future.add_done_callback(lambda _: self._events.put(partial(self._record_when_answered, index, asked)))
                return
        for request, future in asked:
            self._episodes[index].record(request, future.result())
        self._advance(index)


def _show_the_end(episode: Episode) -> None:
    for agent, view in episode.last_views.items():
        policy = episode.spec.policy_of(agent)
        if episode.outcome == "truncated" and agent in episode.latest and isinstance(policy, HasPrompts):
            episode.latest[agent]["next_prompt_tokens"] = policy.prompt_tokens(view, episode.memory[agent])
        if ended := PolicyInfo(policy).ended:
            ended(agent, view, episode.returns[agent])
