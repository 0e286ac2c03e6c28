"""Meta representations for agents (MRA). As in its policy, no weight depends on the number of agents."""

from math import log
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from sparring.core.errors import SparringError
from sparring.credit.estimator import Fraction
from sparring.games.base import Entities, name_of
from sparring.games.layout import Layout, layout_of
from sparring.learn.algorithms.base import Metrics, configurable, mean_metrics
from sparring.learn.algorithms.common.network_learner import OffPolicyLearner
from sparring.learn.transitions import ReplayBuffer, Trajectories, Transitions
from sparring.policies.network.distributions import Categorical, gather_action
from sparring.policies.network.layers import EnsembleMLP, MLPShape, QNetwork, TargetNetwork
from sparring.policies.network.relational import (
    AGENTS,
    Graph,
    Reader,
    RelationalNetwork,
    Scene,
    pooled,
    side_by_side,
    through,
)
from sparring.tables import Steps


class RelationalCritic(nn.Module):
    """Q_i for each of agent i's actions, from what it sees and the graph's mean of what the others see and do.

    A mean cannot be counted from, so it is told the number of agents too.
    """

    def __init__(self, layout: Layout, latents: int, size: int, shape: MLPShape, generator: torch.Generator) -> None:
        super().__init__()
        self.reader, self._one_hot = Reader(layout.entities, latents, size, generator), torch.eye(len(layout.actions))
        self.encoder = EnsembleMLP(self.reader.width + len(layout.actions), size, MLPShape(()), generator, gain=2**0.5)
        self.critic = QNetwork(Layout({"": self.reader.width + size + 1}, {"": layout.actions}), shape, generator)

    def forward(self, scene: Scene, graph: Graph, latent: Tensor, action: Tensor) -> Tensor:
        """From [steps, agents] rows to [copies, steps, agents, actions]. An agent's own action is not read."""
        seen, players = self.reader(scene, scene.even(), latent), scene.players
        weights = torch.zeros(*action.shape, players).masked_scatter(
            ~torch.eye(players, dtype=torch.bool), graph[AGENTS]
        )
        others = weights @ through(self.encoder, [seen, self._one_hot[action]]).relu()
        return self.critic(side_by_side([seen, others, torch.tensor([log(players)])]), torch.zeros_like(action))


class Classifier(nn.Module):
    """Classifies the game from an observation and a graph. It sees only means, or it would just count the agents."""

    def __init__(self, entities: Entities, games: int, generator: torch.Generator) -> None:
        super().__init__()
        own, *widths = (width for *_, width in entities)
        self.layers = EnsembleMLP(own + 2 * sum(widths), games, MLPShape((32,), "tanh"), generator, gain=0.01)

    def forward(self, scene: Scene, graph: Graph) -> Tensor:
        """The log-probability of each game."""
        even = scene.even()
        plain = [pooled(even[kind], x) for kind, x in scene.kinds.items()]
        shifts = [pooled(graph[kind] - even[kind], x) for kind, x in scene.kinds.items()]
        return through(self.layers, [scene.own, *plain, *shifts]).log_softmax(-1)


@configurable
class MRA(OffPolicyLearner):
    """Meta representations for agents: one `relational-network` for games with different numbers of agents.

    A latent z ~ p(z | number of agents) picks a graph g over what an agent sees. Each part has its own objective:

        critics: (Q_i - y_i)^2,  y_i = r_i + gamma * (E Q_target_i(o', a') + alpha * H_i(o'))
        policy, with g fixed: -(E Q_i + alpha * H_i)
        graph: -I(g; a | o)      p and a classifier: -E log P(game | o, g)

    Sums over an agent's own actions and over the latents are exact. An update visits each game in turn, with a buffer
    for each.

    Paper: arXiv:2108.12988.
    Follows: our own reading. The guide "Teams that vary" lists where it leaves the authors' code.

    Attributes:
        gradient_steps: Of the critics and the policy, in each visit to a game. The graph then takes one.
        entropy_coef: alpha, the temperature.
        target_rate: The share of the way to the critics that their targets go at each step.
        reptile_rate: The policy keeps this share of what it has learnt in a visit.
        critic_rate: The critics' learning rate, as a multiple of `learning_rate`.
        graph_rate: The same for the graph. 0 leaves diversity out.
        latent_rate: The same for p and the classifier, which take `gradient_steps` steps on all games together.
        critic_warmup: In so many updates only the critics learn, as a run that starts from another has new ones.
    """

    policy_class: ClassVar = RelationalNetwork
    team: ClassVar = True
    action_kinds: ClassVar = ("listed",)
    extra: ClassVar = ("latent",)

    gamma: Fraction = 0.95
    gradient_steps: PositiveInt = 10
    entropy_coef: NonNegativeFloat = 1 / 30
    target_rate: Fraction = 0.05
    reptile_rate: Fraction = 1.0
    critic_rate: NonNegativeFloat = 1.0
    graph_rate: NonNegativeFloat = 1.0
    latent_rate: NonNegativeFloat = 1.0
    critic_warmup: NonNegativeInt = 0

    @property
    def warming_up(self) -> bool:
        return min(replay.added for replay in self.replays.values()) < self.warmup

    def read_data(self) -> None:
        self.network: RelationalNetwork = self.policy
        self.layouts = {name_of(game): layout_of(game) for game in self.context.games}
        for name, layout in self.layouts.items():
            self.network.check(layout)
            others = next(count for kind, count, _ in layout.entities if kind == AGENTS)
            if not set(layout.agents) <= set(self.context.agents):
                raise SparringError(f"mra trains one policy for every agent of {name}, so it takes no roles.")
            if others != len(layout.agents) - 1:
                raise SparringError(
                    f"mra needs all {len(layout.agents) - 1} other agents among the entities of {name}, "
                    f"which list {others}."
                )
        super().read_data()

    def build(self) -> None:
        module, latents = self.network.relations, self.network.latents
        self.replays = {name: ReplayBuffer(self.buffer) for name in self.layouts}
        self.critic = RelationalCritic(self.layout, latents, self.policy.hidden[0], self.critic_shape, self.rng)
        self.target, self.critic_optimizer = TargetNetwork(self.critic), self.adam(self.critic)
        self.classifier = Classifier(self.layout.entities, len(self.layouts), self.rng)
        self.actor_optimizer, self.graph_optimizer = self.adam(module.reader, module.actor), self.adam(module.attention)
        self.latent_optimizer = self.adam(module.prior, self.classifier)

    def learn(self, steps: Steps) -> Metrics:
        for name, layout in self.layouts.items():
            rows = steps.take(steps["game"] == name)
            if len(rows):
                self.replays[name].add(self.transitions(Trajectories(rows, layout, self.gamma, self.extra)))
        if self.warming_up or not all(self.replays.values()):
            return {}
        found = [metrics for name in self.replays for metrics in self.visit(name)]
        if len(self.replays) > 1 and self._latents_learn:
            found += [self.identify() for _ in range(self.gradient_steps)]
        return mean_metrics(found)

    def visit(self, name: str) -> list[Metrics]:
        """One game's gradient steps, and then the Reptile update of the policy."""
        self._entities, weights = self.layouts[name].entities, self.actor_optimizer.weights
        before = [weight.detach().clone() for weight in weights]
        found = [self.step(self._sample(name)) for _ in range(self.gradient_steps)]
        for weight, old in zip(weights, before, strict=True):
            weight.detach().lerp_(old, 1 - self.reptile_rate)
        return [*found, self.diversify(name)] if self._latents_learn else found

    def step(self, batch: Transitions) -> Metrics:
        latent = batch.extra["latent"].long()
        now, after = (self._seen(features, latent) for features in (batch.features, batch.next_features))
        y = batch.reward
        if batch.discount.any():
            with torch.no_grad():
                y = y + batch.discount * self._soft_value(self.target, *after, latent, batch.next_legal)
        q = gather_action(self.critic(*now, latent, batch.action), batch.action)
        value_loss = (q - y).square().mean()
        self.minimize(self.critic_optimizer, value_loss, self.critic_rate)
        self.target.soft_update(self.target_rate)
        metrics = {"value": self.checked_mean(q), "value_loss": value_loss.item()}
        if self._policy_learns:
            loss = -self._soft_value(self.critic, *now, latent, batch.legal).mean()
            metrics |= {"loss": loss.item(), "grad_norm": self.minimize(self.actor_optimizer, loss)}
        return metrics

    def diversify(self, name: str) -> Metrics:
        """A step of the graph, towards more mutual information between the latent and the action."""
        scene, legal = self._rows(name)
        log_probs = self.network.head_for(scene, self._latents, legal).log_probs
        information = diversity(log_probs, self.network.prior(scene.players).detach()).mean()
        self.minimize(self.graph_optimizer, -information, self.graph_rate)
        return {"diversity": information.item()}

    def identify(self) -> Metrics:
        """A step of the prior and the classifier, towards telling the games apart."""
        losses = []
        for index, name in enumerate(self.replays):
            scene, _ = self._rows(name)
            with torch.no_grad():
                graphs = self.network.relations.attention(scene, self._latents)
            losses.append(-self.network.prior(scene.players) @ self.classifier(scene, graphs)[..., index].mean(1))
        loss = torch.stack(losses).mean()
        self.minimize(self.latent_optimizer, loss, self.latent_rate)
        return {"identification_loss": loss.item()}

    @property
    def _policy_learns(self) -> bool:
        return self.updates >= self.critic_warmup

    @property
    def _latents_learn(self) -> bool:
        return self._policy_learns and self.network.latent is None

    @property
    def _latents(self) -> Tensor:
        """All latents, on an axis before the rows."""
        return torch.arange(self.network.latents)[:, None]

    def _sample(self, name: str) -> Transitions:
        return self.replays[name].sample(self.batch_size, self.rng)

    def _rows(self, name: str) -> tuple[Scene, Tensor]:
        """What one agent saw in each of a batch of steps, and its legal actions."""
        batch, layout = self._sample(name), self.layouts[name]
        rows = torch.arange(len(batch)), torch.randint(len(layout.agents), (len(batch),), generator=self.rng)
        return Scene.of(batch.features[rows], layout.entities), batch.legal[rows]

    @torch.no_grad()
    def _seen(self, features: Tensor, latent: Tensor) -> tuple[Scene, Graph]:
        scene = Scene.of(features, self._entities)
        return scene, self.network.relations.attention(scene, latent)

    def _soft_value(self, critic: Any, scene: Scene, graph: Graph, latent: Tensor, legal: Tensor) -> Tensor:
        """Each agent's soft value, against one draw of the others' actions."""
        head = Categorical(self.network.relations(scene, graph, latent), legal)
        with torch.no_grad():
            action = head.inverse_cdf(1 - torch.rand(*latent.shape, 1, generator=self.rng), 1.0)
            q = critic(scene, graph, latent, action).amin(0)
        return (head.log_probs.exp() * q).sum(-1) + self.entropy_coef * head.entropy()

    def parts(self) -> dict[str, Any]:
        return super().parts() | {f"replay{index}": replay for index, replay in enumerate(self.replays.values())}


def diversity(log_probs: Tensor, prior: Tensor) -> Tensor:
    """I(z; a) for each row of [latents, rows, actions]: the mean KL of a latent's policy from the mixture of all.

    The gradient has to flow through the actions' probabilities too. That of the two logs alone is exactly 0.
    """
    mixture = (prior.log()[:, None, None] + log_probs).logsumexp(0)
    return prior @ (log_probs.exp() * (log_probs - mixture)).sum(-1)
