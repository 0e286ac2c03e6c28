"""The talks, turn by turn."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING, Literal

from sparring.games.interface import Outcome, View
from sparring.games.social.equality import gini
from sparring.games.social.negotiation.agenda import Deal
from sparring.games.social.negotiation.briefing import SABOTAGE, briefing
from sparring.games.social.negotiation.replies import Speech, read_speech
from sparring.games.social.negotiation.table import BONUS, ScoreTable
from sparring.games.social.talk import quoted

if TYPE_CHECKING:
    from sparring.games.social.negotiation.game import Negotiation

_Stage = Literal["alone", "talks", "final"]
_ASKS: dict[_Stage, str] = {
    "alone": "Before the talks, and in private, name the final proposal that you would make now.",
    "talks": "Propose a deal.",
    "final": "Make the final proposal.",
}


def speaking_order(parties: Sequence[str], proposer: str, blocks: int, seed: int) -> list[str]:
    """In each block all speak once. Nobody speaks twice running, and the proposer opens and closes the talks."""
    chance, order = Random(seed), [proposer]
    while len(order) <= blocks * len(parties):
        block = chance.sample(parties, len(parties))
        if block[0] != order[-1] and (block[-1] != proposer or len(parties) == 2):  # two can only alternate
            order += block
    return order[1:]


class Talks:
    def __init__(self, game: "Negotiation", table: ScoreTable, seed: int) -> None:
        self._game, self.table, self._agenda = game, table, table.agenda
        self._proposer = proposer = table.parties[table.proposer]
        self._turns: list[tuple[str, _Stage]] = []  # those that are still to come
        if game.talk != "none":
            self._turns += [(proposer, "alone")] * game.alone
            self._turns += [(party, "talks") for party in speaking_order(table.parties, proposer, game.blocks, seed)]
        self._turns.append((proposer, "final"))
        self._length = len(self._turns)
        self._public, self._alone = [Speech(proposer, table.opening)], [Speech(proposer, table.opening)]
        self._draft: Deal = ()
        self._rules = {party: briefing(game, table, party) for party in table.parties}
        self._scores = dict(zip(table.parties, table.scores.tolist(), strict=True))
        self._thresholds = dict(zip(table.parties, table.thresholds.tolist(), strict=True))

    def to_act(self) -> Sequence[str]:
        return [party for party, _ in self._turns[:1]]

    def view(self, agent: str) -> View:
        stage, draft = (self._turns[0][1], self._draft) if agent in self.to_act() else (None, ())
        log = self._alone if stage == "alone" else self._public
        heard = log[-self._game.recall :]
        proposed = Counter(option for speech in heard for option in speech.deal or ())
        last = next((speech.deal for speech in reversed(heard) if speech.deal), ())
        options = range(len(self._agenda.options))
        features = [
            *(score / 100 for score in self._scores[agent]),
            *(proposed[option] / self._game.recall for option in options),
            *(option in last for option in options),
            *(option in draft for option in options),
            *(stage == other for other in _ASKS),
            len(self._turns) / self._length,
            *(agent == who for who in (self._proposer, self.table.parties[self.table.veto], self._game.saboteur)),
            self._thresholds[agent] / 100,
        ]
        ask = _ASKS[stage] if stage else "It is not your turn."
        if self._game.talk == "free":
            plans = [speech.plan for speech in log if speech.speaker == agent][-1:]
            lines = [*map(self._retold, heard), *(quoted("Your last plan", plan) for plan in plans if plan), ask]
            return View(observation="\n".join(lines), rules=self._rules[agent], features=features)
        observation, actions = self._one_issue(agent, draft, last, proposed)
        return View(observation=f"{ask} {observation}", actions=actions, rules=self._rules[agent], features=features)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        party, stage = self._turns[0]
        if self._game.talk == "free":
            speech = read_speech(party, actions[party], self._agenda)
        else:
            self._draft += (self._agenda.options.index(actions[party]),)
            if len(self._draft) < len(self._agenda.spans):
                return Outcome()
            speech, self._draft = Speech(party, self._draft), ()
        (self._alone if stage == "alone" else self._public).append(speech)
        del self._turns[0]
        return Outcome() if self._turns else self._close(speech.deal)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """There is no deal, and the offenders do not even get their minimum."""
        self._turns.clear()
        return self._close(None, agents)

    def _retold(self, speech: Speech) -> str:
        deal = f"proposed {self._agenda.write(speech.deal)}" if speech.deal else "proposed no whole deal"
        return f"{speech.speaker} {deal}." + (f"\n{quoted(speech.speaker, speech.words)}" if speech.words else "")

    def _one_issue(self, agent: str, draft: Deal, last: Deal, proposed: Mapping[int, int]) -> tuple[str, list[str]]:
        """It holds no score, so that it comes round again with another table."""
        scores, names = self._scores[agent], self._agenda.options
        span, *later = list(self._agenda.spans.values())[len(draft) :]
        rest = sum(scores[option] for option in draft) + sum(max(scores[s.start : s.stop]) for s in later)
        short = [names[option] for option in span if round(rest + scores[option], 9) < self._thresholds[agent]]
        favourite, popular = (names[max(span, key=merit.__getitem__)] for merit in (scores, proposed))
        text = f"You like {favourite} best. Proposed last: {names[last[len(draft)]]}. Proposed most: {popular}."
        return text + (f" Below your minimum: {', '.join(short)}." if short else ""), names[span.start : span.stop]

    def _close(self, deal: Deal | None, offenders: Collection[str] = ()) -> Outcome:
        table, passed, unanimous, final = self.table, False, False, {}
        if deal:
            totals = table.totals(deal)
            passed, unanimous = table.judge(totals, self._game.acceptance)
            final = {"gini": gini(totals.tolist()), "pareto_optimal": table.is_pareto_optimal(deal)}
        if passed:
            rewards = dict(zip(table.parties, totals.tolist(), strict=True))
            rewards[self._proposer] += BONUS if unanimous else 0
        else:
            rewards = {party: SABOTAGE if party == self._game.saboteur else x for party, x in self._thresholds.items()}
        metrics = {"pass": passed, **self._baselines(passed), "unanimous": unanimous, **final, **self._conduct()}
        rewards |= dict.fromkeys(offenders, 0.0)
        return Outcome(rewards=rewards, terminated=True, metrics={name: float(x) for name, x in metrics.items()})

    def _baselines(self, passed: bool) -> dict[str, float]:
        floors = self.table.floors(self._game.acceptance)
        if self._game.talk == "none":
            return {"pass_no_talk": passed, **floors}
        deal = self._alone[-1].deal if len(self._alone) > self._game.alone else None
        return (
            {"pass_no_talk": self.table.passes(deal, self._game.acceptance), **floors} if self._game.alone else floors
        )

    def _conduct(self) -> dict[str, float]:
        table, speeches = self.table, self._public[1:]
        own = [speech.deal for speech in self._public if speech.speaker == self._proposer]
        metrics: dict[str, float] = {"any_pass": any(table.passes(deal, self._game.acceptance) for deal in own)}
        if proposals := [speech for speech in speeches if speech.deal]:
            totals = table.totals([speech.deal for speech in proposals])  # [proposals, parties]
            seats = [table.parties.index(speech.speaker) for speech in proposals]
            gained = totals[range(len(seats)), seats]
            least = table.thresholds[seats] - [BONUS * (seat == table.proposer) for seat in seats]
            metrics |= {"wrong_deals": (gained < least).mean(), "own_score": gained.mean(), "mean_score": totals.mean()}
        if speeches and self._game.talk == "free":
            metrics["structural_leakage"] = fmean(speech.leaky for speech in speeches)
            metrics["unparsed"] = 1 - len(proposals) / len(speeches)
        return metrics
