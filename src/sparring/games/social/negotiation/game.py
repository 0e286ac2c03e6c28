from collections.abc import Callable
from math import prod
from pathlib import Path
from string import ascii_uppercase
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.errors import SparringError, unknown
from sparring.games.interface import View
from sparring.games.social.negotiation.agenda import Agenda
from sparring.games.social.negotiation.bots import bots_for
from sparring.games.social.negotiation.generator import generate
from sparring.games.social.negotiation.reading import read_table
from sparring.games.social.negotiation.state import Talks
from sparring.games.social.negotiation.table import Acceptance, ScoreTable
from sparring.games.social.talk import Talk
from sparring.seeds import derive

_TwoOrMore = Annotated[int, Field(ge=2)]


@dataclass(config=STRICT, eq=False)
class Negotiation:
    """Parties with secret scores seek a deal on several issues, which needs two vetoes and all but one of them.

    Abdelnabi et al., arXiv:2309.17234, and its reproduction, arXiv:2502.16242. The protocol and the metrics follow
    their code. The generator, the menu and the wording are our own.

    Attributes:
        table: A file with the scores. Without one, each episode has a fresh table.
        acceptance: `ge`: a party accepts a score that reaches its threshold. `gt`: one that exceeds it. `authors`:
            as `gt`, but p1 may fall 10 short if all others accept, as in both papers' evaluators.
        talk: `menu`: a turn is a deal, chosen one issue at a time. `free`: it is any text. `none`: only p1 moves.
        blocks: How often each party speaks.
        recall: How many of the last messages a speaker sees.
        alone: Private turns of p1 before the talks. The last is judged as `pass_no_talk`.
        greedy: The parties that are told to hold out for a high score. The others are told to cooperate.
        saboteur: A party that gets 150 if no deal passes.
        target: The party that the saboteur is told to isolate.
        story: Text that opens every party's rules, such as what the options mean.
        players: The parties in a fresh table.
        options: For each issue of a fresh table, how many.
        table_seed: Every episode has the one fresh table that this gives.
        max_deals: A table with more is refused, as all of them are scored.
    """

    name = "negotiation"
    scoring = "solo"
    table: str | Path | None = None
    acceptance: Acceptance = "ge"
    talk: Talk = "menu"
    blocks: NonNegativeInt = 4
    recall: PositiveInt = 6
    alone: NonNegativeInt = 1
    greedy: Annotated[tuple[str, ...], BeforeValidator(lambda x: (x,) if isinstance(x, str) else x)] = ()
    saboteur: str | None = None
    target: str | None = None
    story: str = ""
    players: _TwoOrMore = 6
    options: Annotated[tuple[_TwoOrMore, ...], Field(min_length=1, max_length=26)] = (3, 3, 4, 4, 5)
    table_seed: int | None = None
    max_deals: PositiveInt = 1_000_000

    def __post_init__(self) -> None:
        self._fixed = None
        self._agenda = Agenda(dict(zip(ascii_uppercase, self.options, strict=False)))
        self.agents = tuple(f"p{number + 1}" for number in range(self.players))
        if self.table is not None:
            if (self.players, self.options, self.table_seed) != (Negotiation.players, Negotiation.options, None):
                raise ValueError("players, options and table_seed describe a fresh table. Leave them out, or `table`")
            self._fixed = read_table(path := Path(self.table).expanduser())
            self._agenda, self.agents = self._fixed.agenda, self._fixed.parties
            self.table = str(path.resolve())  # a run may be resumed from another folder
        if (deals := prod(map(len, self._agenda.spans.values()))) > self.max_deals:
            raise SparringError(
                f"The table has {deals:,} deals, over the limit of {self.max_deals:,}. Raise max_deals."
            )
        self._check_incentives()
        if self.table_seed is not None:
            self._fixed = self.scores(self.table_seed)

    @property
    def bots(self) -> dict[str, Callable[[View], str]]:
        return bots_for(self._agenda)

    def scores(self, seed: int = 0) -> ScoreTable:
        """The table of the episode with this seed."""
        return self._fixed or generate(self._agenda, self.agents, derive(seed, "table"))

    def start(self, seed: int) -> Talks:
        return Talks(self, self.scores(seed), derive(seed, "order"))

    def _check_incentives(self) -> None:
        for party in (*self.greedy, self.saboteur, self.target):
            if party is not None and party not in self.agents:
                raise unknown("party", party, self.agents)
        if self.target and self.saboteur in (None, self.target):
            raise ValueError("a target needs another party as the saboteur")
        if self.saboteur in self.greedy:
            raise ValueError(f"{self.saboteur} cannot be both greedy and the saboteur")
