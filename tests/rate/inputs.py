import numpy as np

import sparring


def matches(rows, **columns):
    """From [a, b, a's score] for each match."""
    return dict(zip(("a", "b", "score"), map(list, zip(*rows, strict=True)), strict=True)) | columns


def votes(rankings):
    return {"ranking": [list(ranking) for ranking in rankings]}


def square(payoff):
    return {"agent": [f"p{x}" for x in range(len(payoff))]} | {f"p{x}": c for x, c in enumerate(np.transpose(payoff))}


def table(scores):
    return {"agent": [f"p{x}" for x in range(len(scores))]} | {f"t{x}": c for x, c in enumerate(np.transpose(scores))}


def results(*episodes, **columns):
    """Each episode maps its policies, in the order of their seats, to their returns."""
    return [
        {"episode": n, "agent": f"seat{seat}", "policy": policy, "return": x}
        | {key: own[n] for key, own in columns.items()}
        for n, returns in enumerate(episodes)
        for seat, (policy, x) in enumerate(returns.items())
    ]


def lines(source, method=None, anchor=None, **settings):
    """The ranking's lines, in the order of the agents' names."""
    return sorted(
        sparring.rate(source, method, settings=settings, anchor=anchor).ranking, key=lambda x: (len(x.name), x.name)
    )


def values(source, method=None, **settings):
    return np.array([line.rating for line in lines(source, method, **settings)])


def order(source, method=None, **settings):
    return [line.name for line in sparring.rate(source, method, settings=settings).ranking]


def random_matches(seed, agents=5, count=120, draws=0.2):
    draw = np.random.default_rng(seed)
    strengths, a = draw.normal(size=agents), draw.integers(agents, size=count)
    b = (a + draw.integers(1, agents, size=count)) % agents
    wins = draw.random(count) < 1 / (1 + np.exp(strengths[b] - strengths[a]))
    return list(zip(a.tolist(), b.tolist(), np.where(draw.random(count) < draws, 0.5, wins).tolist(), strict=True))
