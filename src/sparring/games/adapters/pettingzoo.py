"""PettingZoo's environments, in which agents take turns (AEC) or act at once (parallel).

Its classic games are put into words here, as their text renderings show hidden cards or do not exist.
"""

from importlib import import_module
from typing import Any

import numpy as np
import pettingzoo
from pettingzoo.env_registry.exceptions import PettingZooRegistryError

from sparring.core.errors import SparringError, unknown
from sparring.games.adapters.farama import DEFAULT_STEPS, SETTINGS, SpacedGame, SpacedState
from sparring.games.adapters.spaces import Wording, grid
from sparring.games.base import Entities, Outcome, View

_COLUMNS = "ABCDEFGHJKLMNOPQRSTUVWXYZ"  # of a Go board, which has no I


class _BoardWording(Wording):
    scoring = "win-loss"
    worst_episode = -1

    def player(self, agent: str) -> int:
        return self.env.possible_agents.index(agent)

    def marks(self, agent: str, observation: Any) -> Any:
        """The planes are the observer's and the other's, in that order."""
        planes, player = observation["observation"], self.player(agent)
        return np.where(planes[..., player], "X", np.where(planes[..., 1 - player], "O", "."))


class TicTacToeWording(_BoardWording):
    rules = "Tic-tac-toe: three in a row, column or diagonal wins. A move is the number of a free cell."

    def observe(self, agent: str, observation: Any) -> str:
        marks = self.marks(agent, observation)
        cells = np.where(marks == ".", np.arange(9).reshape(3, 3).astype(str), marks)
        return f"{grid(cells.T)}\nYou are {'XO'[self.player(agent)]}."


class ConnectFourWording(_BoardWording):
    rules = "Connect Four: drop a piece into a column. Four in a row, column or diagonal wins."

    def observe(self, agent: str, observation: Any) -> str:
        return f"{grid(['0123456', *self.marks(agent, observation)])}\nYou are {'XO'[self.player(agent)]}."


class ChessWording(_BoardWording):
    rules = "Chess. White's pieces are capitals. A move is two squares, as in e2e4, and a letter for a promotion."

    def observe(self, agent: str, observation: Any) -> str:
        board, side = self.env.board, ("White", "Black")[self.player(agent)]
        ranks = [f"{8 - index} {rank}" for index, rank in enumerate(str(board).splitlines())]
        return "\n".join([*ranks, "  a b c d e f g h", f"FEN: {board.fen()}", f"You are {side}."])

    def name(self, agent: str, action: int) -> str:
        utilities = import_module("pettingzoo.classic.chess.chess_utils")
        return utilities.action_to_move(self.env.board, action, self.player(agent)).uci()


class GoWording(_BoardWording):
    @property
    def rules(self) -> str:  # type: ignore[override]
        return f"Go, with area scoring and a komi of {self.env._komi} for O. Two passes in a row end the game."

    def observe(self, agent: str, observation: Any) -> str:
        position, size = self.env._go, self.env._N
        rows = [[f"{size - index:2}", *(".XO"[stone] for stone in row)] for index, row in enumerate(position.board)]
        passed = " The last move was a pass." if position.recent and position.recent[-1].move is None else ""
        return f"{grid([['  ', *_COLUMNS[:size]], *rows])}\nYou are {'XO'[self.player(agent)]}.{passed}"

    def name(self, agent: str, action: int) -> str:
        size = self.env._N
        row, column = divmod(action, size)
        return "pass" if row == size else f"{_COLUMNS[column]}{size - row}"

    def prepare(self) -> None:
        """The library keeps the size of the newest board in a module, for all boards."""
        if import_module("pettingzoo.classic.go.go_base").N != self.env._N:
            self.env._overwrite_go_global_variables(self.env._N)


class RockPaperScissorsWording(Wording):
    scoring = "margin"

    @property
    def rules(self) -> str:  # type: ignore[override]
        return f"Rock, paper, scissors, for {self.env.max_cycles} rounds. A win pays 1, and a loss costs 1."

    def observe(self, agent: str, observation: Any) -> str:
        if observation == self.env._none:
            return "This is the first round."
        return f"In the last round the other player chose {self.name(agent, int(observation))}."

    def name(self, agent: str, action: int) -> str:
        return self.env._moves[action].lower()

    def worst_return(self, steps: int) -> float:
        return -min(steps, self.env.max_cycles)


class HoldemWording(Wording):
    rules = "Limit Texas hold'em, with blinds of 1 and 2. A card is its suit and then its rank."
    actions: tuple[str, ...] = ("call", "raise", "fold", "check")
    scoring = "margin"
    worst_episode = -(2 + 4 * 2 + 4 * 2 + 4 * 4 + 4 * 4) / 2  # the blind and four raises a round, in big blinds

    def observe(self, agent: str, observation: Any) -> str:
        """The library's vector does not tell a player's own cards from those on the table."""
        agents = self.env.possible_agents
        known = self.env.env.get_state(agents.index(agent))
        table, hand = known["raw_obs"], np.atleast_1d(known["raw_obs"]["hand"])
        shared = table.get("public_cards") or [table.get("public_card") or "none"]
        bets = [f"{agents[player]} {getattr(x, 'name', x).lower()}" for player, x in known["action_record"]]
        chips = [f"{name} {count}" for name, count in zip(agents, table["all_chips"], strict=True)]
        return (
            f"You are {agent}. Your cards: {' '.join(hand)}. On the table: {' '.join(shared)}.\n"
            f"In the pot: {', '.join(chips)}.\nMoves so far: {', '.join(bets) or 'none'}."
        )


class LeducWording(HoldemWording):
    rules = (
        "Leduc hold'em, with two each of J, Q and K. You get one card and bet, then one is dealt to the table and you "
        "bet again. A pair wins, else the higher card. A card is its suit and then its rank."
    )
    worst_episode = -(2 + 2 * 2 + 2 * 4) / 2


class NoLimitHoldemWording(HoldemWording):
    rules = "No-limit Texas hold'em, with 100 chips each and blinds of 1 and 2. A card is its suit and then its rank."
    actions = ("fold", "check_call", "raise_half_pot", "raise_pot", "all_in")
    worst_episode = -100  # this game pays in chips


class HanabiWording(Wording):
    rules = (
        "Hanabi: together, play each colour's cards in rising order. You see every hand but your own (XX), and beside "
        "each card what its holder was told. A hint costs a token, and a discard brings one back. A wrong card costs "
        "a life, and with the last life all points are lost."
    )
    scoring = "team"
    worst_episode = 0

    def observe(self, agent: str, observation: Any) -> str:
        return self.env.hanabi_env.game_state.observation_string(self.env.possible_agents.index(agent))

    def name(self, agent: str, action: int) -> str:
        return self.env.hanabi_env.game_state.action_to_string(action).strip("()")


class SpreadWording(Wording):
    rules = "Cover all landmarks with your team, one agent to each, and do not collide."
    scoring = "team"  # but for a small penalty of one's own

    @property
    def entities(self) -> Entities:  # type: ignore[override]
        """What follows them is the agents' speech, and they are mute. A limited view has no fixed list."""
        scenario, count = self.env.scenario, len(self.env.possible_agents)
        limited = scenario.num_agent_neighbors or scenario.num_landmark_neighbors or scenario.radius
        return () if limited else (("self", 1, 4), ("landmarks", count, 2), ("agents", count - 1, 2))


WORDINGS: dict[str, type[Wording]] = {
    "classic/tictactoe-v3": TicTacToeWording,
    "classic/connect_four-v3": ConnectFourWording,
    "classic/chess-v6": ChessWording,
    "classic/go-v6": GoWording,
    "classic/rps-v2": RockPaperScissorsWording,
    "classic/leduc_holdem-v4": LeducWording,
    "classic/texas_holdem-v4": HoldemWording,
    "classic/texas_holdem_no_limit-v6": NoLimitHoldemWording,
    "classic/hanabi-v5": HanabiWording,
    "mpe/simple_spread-v4": SpreadWording,
}


class PettingZooGame(SpacedGame):
    __doc__ = f"""A PettingZoo environment, as in pettingzoo:classic/go-v6(board_size=9) or pettingzoo:file.py:make.

    Settings that are not listed go to the environment. An id that has both forms is played in the parallel one.
    {SETTINGS}"""

    prefix = "pettingzoo"

    def start(self, seed: int) -> SpacedState:
        return super().start(seed) if self.parallel else TurnsState(self, seed)

    @property
    def layout(self) -> Any:
        """Where agents take turns, the name of an action can depend on the position, so only play can find them."""
        return super().layout if self.parallel else None

    def look_up(self) -> type[Wording]:
        if self.source.startswith("mpe/"):
            import_module("mpe2")  # which registers its ids
        for form in ("parallel", "aec"):
            try:
                self._form, self._spec = form, pettingzoo.spec(form, self.source)
            except PettingZooRegistryError:
                continue
            return WORDINGS.get(self._spec.id, Wording)
        raise unknown("PettingZoo environment", self.source, pettingzoo.aec_registry | pettingzoo.parallel_registry)

    def make(self) -> Any:
        env = (
            self.factory(**self.settings) if self.factory else pettingzoo.make(self._form, self._spec, **self.settings)
        )
        if not isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
            raise SparringError(f"{self.name} must give an AECEnv or a ParallelEnv, but gave {type(env).__name__}.")
        return env

    def inspect(self, env: Any) -> None:
        agents = getattr(env, "possible_agents", None)
        if not agents:
            raise SparringError(f"{self.name} has no `possible_agents`, so its agents are not known in advance.")
        self.parallel = isinstance(env, pettingzoo.ParallelEnv)
        cycles = getattr(env.unwrapped, "max_cycles", None) or DEFAULT_STEPS
        self.ticks = self.ticks or cycles * (1 if self.parallel else len(agents))


class TurnsState(SpacedState):
    """One episode of an AEC environment."""

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self._find_acting()

    def act(self, actions: dict[str, Any]) -> Outcome:
        self.env.step(*actions.values())
        rewards = dict(self.env.rewards)  # now, as a finished agent's last step clears them
        self._find_acting()
        return self.outcome(rewards)

    def view(self, agent: str) -> View:
        if agent in self._unseen:
            with self.rng.entered():
                waiting = self._unseen.pop(agent)
                self.see(waiting, self.env.observe(waiting))
        return super().view(agent)

    def _find_acting(self) -> None:
        """A finished agent is selected once more, and must be stepped with None."""
        env, self.acting = self.env, ()
        while env.agents and not self.acting:
            agent, (observation, _, terminated, truncated, info) = env.agent_selection, env.last()
            if terminated or truncated:
                self._truncated |= not terminated
                self.see(agent, observation)
                env.step(None)
                if agent in env.agents:
                    raise ValueError(f"{agent} has finished, but step(None) did not remove it from `agents`")
            else:
                self.see(agent, observation, info, env.action_space(agent))
                self.acting = (str(agent),)
        self._unseen = {str(agent): agent for agent in env.agents if str(agent) not in self.acting}
