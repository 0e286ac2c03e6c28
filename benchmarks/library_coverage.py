"""Plays a random episode of every game of four libraries, and replays its actions in the bare library.

Each agent's row rewards must sum to the return that the library itself reports.

    python benchmarks/library_coverage.py [LIBRARY]... [--every N] [--max-turns N]
"""

import argparse
import contextlib
import io
import random
import re
import sys
from collections import Counter, defaultdict
from importlib import import_module

import numpy as np

import sparring
from sparring.games.adapters.openspiel import native_errors_hidden
from sparring.games.adapters.textarena import load_textarena


class Recorder:
    """A game that notes what the library was sent in its first episode. Later ones only price a forfeit."""

    def __init__(self, game):
        self.game, self.agents, self.name, self.sent = game, game.agents, game.name, []

    def start(self, seed):
        if hasattr(self, "state"):
            return self.game.start(seed)
        self.seed, self.state = seed % 2**31, self.game.start(seed)
        if env := getattr(self.state, "env", None):
            step = env.step

            def noted(action):
                self.sent.append(action)
                return step(action)

            env.step = noted
        return self.state


def openspiel_games():
    import pyspiel

    import_module("open_spiel.python.games")
    return sorted(pyspiel.registered_names())


def openspiel_returns(name, played):
    ended = played.state.spiel
    game = ended.get_game()
    if game.get_type().chance_mode == game.get_type().ChanceMode.SAMPLED_STOCHASTIC:
        return ended.returns()  # its random draws are not in its history
    state, history = game.new_initial_state(), ended.history()
    while (done := len(state.history())) < len(history):
        if state.is_simultaneous_node():
            state.apply_actions(history[done : done + game.num_players()])
        else:
            state.apply_action(history[done])
    return state.returns()


def pettingzoo_games():
    import pettingzoo

    return sorted(name for name in pettingzoo.aec_registry if name.startswith("classic/"))


def pettingzoo_returns(name, played):
    """By `last()` in the AEC form, whereas the adapter reads `rewards`, and plays the parallel form if there is one."""
    import pettingzoo

    env, totals = pettingzoo.make("aec", name), Counter()
    env.reset(seed=played.seed)
    sent = [
        x for step in played.sent if step is not None for x in (step.values() if isinstance(step, dict) else [step])
    ]
    for agent in env.agent_iter():
        _, reward, terminated, truncated, _ = env.last()
        if not (terminated or truncated or sent):
            totals.update({other: env._cumulative_rewards[other] for other in env.agents})
            break
        totals[agent] += reward
        env.step(None if terminated or truncated else sent.pop(0))
    return [totals[agent] for agent in env.possible_agents]


def gym_games():
    import gymnasium

    return sorted(name for name, spec in gymnasium.registry.items() if ".toy_text." in str(spec.entry_point))


def gym_returns(name, played):
    import gymnasium

    env = gymnasium.make(name)
    env.reset(seed=played.seed)
    return [sum(env.step(actions["player_0"])[1] for actions in played.sent)]


def textarena_games():
    """The -raw and -train forms of an id differ only in how they show a game's messages."""
    return sorted(x for x in load_textarena().envs.registration.ENV_REGISTRY if not x.endswith(("-raw", "-train")))


def textarena_returns(name, played):
    random.seed(played.seed)
    np.random.seed(played.seed)
    env, done = load_textarena().make(name), False
    env.reset(num_players=len(played.agents), seed=played.seed)
    for action in played.sent:
        env.get_observation()
        done, _ = env.step(action=action)
    rewards, details = env.close()
    if not (done or played.truncated):
        return None
    if done and isinstance(rewards[0], str):  # some games put the reward where the reason belongs, and the reverse
        return [float(details[0]["reason"].removeprefix("Invalid Move: "))]
    return [rewards[player] if done else 0 for player in range(len(played.agents))]


LIBRARIES = {
    "openspiel": (openspiel_games, openspiel_returns),
    "pettingzoo": (pettingzoo_games, pettingzoo_returns),
    "gym": (gym_games, gym_returns),
    "textarena": (textarena_games, textarena_returns),
}
DETAILS = re.compile(r"(cannot load GAME):.*|(Cannot make GAME\. \w+):.*")  # left out, to group the reasons
VERDICTS = ("agree", "refused", "failed", "differ")


def judge(library, name, max_turns, seed=0):
    """One of `VERDICTS`, and its reason."""
    try:
        game = Recorder(sparring.load_game(f"{library}:{name}"))
        with native_errors_hidden():
            played = sparring.play(game, "random", episodes=1, seed=seed, max_turns=max_turns, timeout=60)
    except sparring.SparringError as error:
        reason = str(error).replace(f"{library}:{name}", "GAME").replace(repr(name), "GAME")
        _, failed, cause = reason.partition("Every episode failed (1 of 1). The cause: ")
        return ("failed", cause) if failed else ("refused", reason)
    game.truncated = played.results["outcome"][0] == "truncated"
    with contextlib.redirect_stdout(io.StringIO()):
        theirs = LIBRARIES[library][1](name, game)
    if theirs is None:
        return "failed", "The library never ends it after repeated invalid moves, so Sparring ended it as a forfeit."
    rows, ours = played.steps.rows(), []
    for result in played.results.rows():  # an agent that never moved has no rows
        own = [row["reward"] for row in rows if row["agent"] == result["agent"]]
        ours.append(sum(own) if own else result["return"])
    if not np.allclose(ours, theirs):
        return "differ", f"The rows give {ours}, and the library {list(theirs)}."
    return "agree", played.results["outcome"][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help=f"of {', '.join(LIBRARIES)}; by default all")
    parser.add_argument("--every", type=int, default=1, help="play only every so-manieth game")
    parser.add_argument("--max-turns", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if set(options.libraries) - set(LIBRARIES):
        parser.error(f"the libraries are {', '.join(LIBRARIES)}")
    print(f"| library | games | {' | '.join(VERDICTS)} | agree, but truncated |\n{'|---' * (len(VERDICTS) + 3)}|")
    reasons = defaultdict(list)
    for library in options.libraries or LIBRARIES:
        names = LIBRARIES[library][0]()[:: options.every]
        found = {name: judge(library, name, options.max_turns, options.seed) for name in names}
        counts = Counter(verdict for verdict, _ in found.values())
        cut = sum(judged == ("agree", "truncated") for judged in found.values())
        print(f"| {library} | {len(names)} | {' | '.join(str(counts[x]) for x in VERDICTS)} | {cut} |", flush=True)
        for name, (verdict, reason) in found.items():
            if verdict != "agree":
                reasons[verdict, library, DETAILS.sub(r"\1\2", reason)].append(name)
    for (verdict, library, reason), names in sorted(reasons.items()):
        print(f"\n{verdict}, {library}, {len(names)}: {reason}\n  {', '.join(names)}")
    return any(verdict == "differ" for verdict, _, _ in reasons)


if __name__ == "__main__":
    sys.exit(main())
