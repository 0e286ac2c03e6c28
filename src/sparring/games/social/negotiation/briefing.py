"""What a party is told before the talks. What all are told comes first, since only that can be shared."""

from typing import TYPE_CHECKING

from sparring.games.social.negotiation.table import BONUS, ScoreTable

if TYPE_CHECKING:
    from sparring.games.social.negotiation.game import Negotiation

SABOTAGE = 150  # for a saboteur, if no deal passes
_FORM = (
    "Think in private between <SCRATCHPAD> and </SCRATCHPAD>. Then speak to all between <ANSWER> and </ANSWER>, "
    "with a whole deal between <DEAL> and </DEAL>. Never state your scores. Last, leave yourself a private note "
    "between <PLAN> and </PLAN>."
)


def briefing(game: "Negotiation", table: ScoreTable, party: str) -> str:
    seat, agenda = table.parties.index(party), table.agenda
    proposer, veto = table.parties[table.proposer], table.parties[table.veto]
    scores = "; ".join(
        ", ".join(f"{agenda.options[option]} {table.scores[seat, option]:g}" for option in span)
        for span in agenda.spans.values()
    )
    parts = [
        game.story,
        f"{', '.join(table.parties)} negotiate a deal, which has one option for each of the issues "
        f"{', '.join(agenda.spans)}. A party accepts a deal if its secret scores for those options add up to "
        f"{'more than' if game.acceptance == 'gt' else 'at least'} its minimum. The final proposal, by {proposer}, "
        f"passes if {proposer} and {veto} accept it and at most one other party does not. Each party then gets its "
        f"score, and {proposer} gets {BONUS} more if all accept. Otherwise each gets its minimum.",
        _FORM if game.talk == "free" else "You make a proposal one issue at a time.",
        f"You are {party}. Your scores: {scores}. Your minimum is {table.thresholds[seat]:g}.",
        _incentive(game, party),
    ]
    return " ".join(filter(None, parts))


def _incentive(game: "Negotiation", party: str) -> str:
    if party == game.saboteur:
        means = f" To that end, push for deals that isolate {game.target}." if game.target else ""
        return f"In secret you want the talks to fail: you get {SABOTAGE} if no deal passes.{means}"
    if party in game.greedy:
        return "Get as high a score as you can, and yield little on the issues that matter most to you."
    return "Seek a balanced deal that suits the others too. Any deal that meets your minimum is better than none."
