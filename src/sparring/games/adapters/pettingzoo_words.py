"""PettingZoo's classic games in words. Their text renderings show hidden cards or do not exist, so none is used."""

from importlib import import_module
from typing import Any

import numpy as np

from sparring.games.adapters.wording import Wording, grid
from sparring.games.interface import Entities

_COLUMNS = "ABCDEFGHJKLMNOPQRSTUVWXYZ"  # of a Go board, which has no I


class _Board(Wording):
    scoring = "win-loss"

    def seat(self, agent: str) -> int:
        return self.env.possible_agents.index(agent)

    def marks(self, agent: str, observation: Any) -> Any:
        """The planes are the observer's and the other's, in that order."""
        planes, seat = observation["observation"], self.seat(agent)
        return np.where(planes[..., seat], "X", np.where(planes[..., 1 - seat], "O", "."))

    def worst_return(self, steps: int) -> float:
        return -1


class TicTacToe(_Board):
    rules = "Tic-tac-toe: three in a row, column or diagonal wins. A move is the number of a free cell."

    def observe(self, agent: str, observation: Any) -> str:
        marks = self.marks(agent, observation)
        cells = np.where(marks == ".", np.arange(9).reshape(3, 3).astype(str), marks)
        return f"{grid(cells.T)}\nYou are {'XO'[self.seat(agent)]}."


class ConnectFour(_Board):
    rules = "Connect Four: drop a piece into a column. Four in a row, column or diagonal wins."

    def observe(self, agent: str, observation: Any) -> str:
        return f"{grid(['0123456', *self.marks(agent, observation)])}\nYou are {'XO'[self.seat(agent)]}."


class Chess(_Board):
    rules = "Chess. White's pieces are capitals. A move is two squares, as in e2e4, and a letter for a promotion."

    def observe(self, agent: str, observation: Any) -> str:
        board, side = self.env.board, ("White", "Black")[self.seat(agent)]
        ranks = [f"{8 - index} {rank}" for index, rank in enumerate(str(board).splitlines())]
        return "\n".join([*ranks, "  a b c d e f g h", f"FEN: {board.fen()}", f"You are {side}."])

    def name(self, agent: str, action: int) -> str:
        utilities = import_module("pettingzoo.classic.chess.chess_utils")
        return utilities.action_to_move(self.env.board, action, self.seat(agent)).uci()


class Go(_Board):
    @property
    def rules(self) -> str:  # type: ignore[override]
        return f"Go, with area scoring and a komi of {self.env._komi} for O. Two passes in a row end the game."

    def observe(self, agent: str, observation: Any) -> str:
        position, size = self.env._go, self.env._N
        rows = [[f"{size - index:2}", *(".XO"[stone] for stone in row)] for index, row in enumerate(position.board)]
        passed = " The last move was a pass." if position.recent and position.recent[-1].move is None else ""
        return f"{grid([['  ', *_COLUMNS[:size]], *rows])}\nYou are {'XO'[self.seat(agent)]}.{passed}"

    def name(self, agent: str, action: int) -> str:
        row, column = divmod(action, size := self.env._N)
        return "pass" if row == size else f"{_COLUMNS[column]}{size - row}"

    def prepare(self) -> None:
        """The library keeps the size of the newest board in a module, for all boards."""
        if import_module("pettingzoo.classic.go.go_base").N != self.env._N:
            self.env._overwrite_go_global_variables(self.env._N)


class RockPaperScissors(Wording):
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


class Holdem(Wording):
    rules = "Limit Texas hold'em, with blinds of 1 and 2. A card is its suit and then its rank."
    moves: tuple[str, ...] = ("call", "raise", "fold", "check")
    scoring = "margin"
    most_lost = (2 + 4 * 2 + 4 * 2 + 4 * 4 + 4 * 4) / 2  # the blind and four raises a round, in big blinds

    def observe(self, agent: str, observation: Any) -> str:
        """The library's vector does not tell a player's own cards from those on the table."""
        agents = self.env.possible_agents
        known = self.env.env.get_state(agents.index(agent))
        table, hand = known["raw_obs"], np.atleast_1d(known["raw_obs"]["hand"])
        shared = table.get("public_cards") or [table.get("public_card") or "none"]
        bets = [f"{agents[seat]} {getattr(x, 'name', x).lower()}" for seat, x in known["action_record"]]
        chips = [f"{name} {count}" for name, count in zip(agents, table["all_chips"], strict=True)]
        return (
            f"You are {agent}. Your cards: {' '.join(hand)}. On the table: {' '.join(shared)}.\n"
            f"In the pot: {', '.join(chips)}.\nMoves so far: {', '.join(bets) or 'none'}."
        )

    def worst_return(self, steps: int) -> float:
        return -self.most_lost


class Leduc(Holdem):
    rules = (
        "Leduc hold'em, with two each of J, Q and K. You get one card and bet, then one is dealt to the table and you "
        "bet again. A pair wins, else the higher card. A card is its suit and then its rank."
    )
    most_lost = (2 + 2 * 2 + 2 * 4) / 2


class NoLimitHoldem(Holdem):
    rules = "No-limit Texas hold'em, with 100 chips each and blinds of 1 and 2. A card is its suit and then its rank."
    moves = ("fold", "check_call", "raise_half_pot", "raise_pot", "all_in")
    most_lost = 100  # this game pays in chips


class Hanabi(Wording):
    rules = (
        "Hanabi: together, play each colour's cards in rising order. You see every hand but your own (XX), and beside "
        "each card what its holder was told. A hint costs a token, and a discard brings one back. A wrong card costs "
        "a life, and with the last life all points are lost."
    )
    scoring = "team"

    def observe(self, agent: str, observation: Any) -> str:
        return self.env.hanabi_env.game_state.observation_string(self.env.possible_agents.index(agent))

    def name(self, agent: str, action: int) -> str:
        return self.env.hanabi_env.game_state.action_to_string(action).strip("()")

    def worst_return(self, steps: int) -> float:
        return 0


class Spread(Wording):
    rules = "Cover all landmarks with your team, one agent to each, and do not collide."
    scoring = "team"  # but for a small penalty of one's own

    @property
    def entities(self) -> Entities:  # type: ignore[override]
        """What follows them is the agents' speech, and they are mute. A limited view has no fixed list."""
        scenario, count = self.env.scenario, len(self.env.possible_agents)
        limited = scenario.num_agent_neighbors or scenario.num_landmark_neighbors or scenario.radius
        return () if limited else (("self", 1, 4), ("landmarks", count, 2), ("agents", count - 1, 2))


WORDINGS: dict[str, type[Wording]] = {
    "classic/tictactoe-v3": TicTacToe,
    "classic/connect_four-v3": ConnectFour,
    "classic/chess-v6": Chess,
    "classic/go-v6": Go,
    "classic/rps-v2": RockPaperScissors,
    "classic/leduc_holdem-v4": Leduc,
    "classic/texas_holdem-v4": Holdem,
    "classic/texas_holdem_no_limit-v6": NoLimitHoldem,
    "classic/hanabi-v5": Hanabi,
    "mpe/simple_spread-v4": Spread,
}
