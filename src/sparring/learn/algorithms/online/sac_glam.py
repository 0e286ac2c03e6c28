from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from math import exp
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.credit.chain import Chain
from sparring.credit.estimator import Fraction
from sparring.credit.tokens import token_counts
from sparring.learn.algorithms.base import Learner, Metrics, configurable, mean_metrics
from sparring.learn.algorithms.online.sac import Temperature
from sparring.learn.model import MicroBatch, logprobs
from sparring.learn.optim import OptimizerKind
from sparring.learn.schedule import Schedule, default_rate
from sparring.learn.transitions import terminal_rows
from sparring.policies.base import HasStates, knows_probabilities
from sparring.policies.network.layers import AgentMLP, MLPShape, TargetNetwork
from sparring.tables import Steps


class Prompt(NamedTuple):
    """A state, as a language model in `choose` mode has it."""

    tokens: tuple[int, ...]
    legal: tuple[str, ...]


class Transition(NamedTuple):
    """`action` is a place in the prompt's `legal`. `after` is None where the episode has terminated."""

    prompt: Prompt
    action: int
    reward: float
    discount: float
    after: Prompt | None


@configurable
class SACGLAM(Learner):
    """Soft actor-critic for a language model that chooses among listed actions, with a replay buffer.

        y = r + gamma^n * sum_a policy(a | s') * (Q_target(s', a) - alpha * log policy(a | s'))
        critic: (Q - y)^2,  actor: sum_a policy(a | s) * (alpha * log policy(a | s) - Q(s, a))

    The critic is a small network on the starting model's hidden states of the prompt and of the action. The recipe's
    `hindsight` adds relabelling.

    Paper: arXiv:2410.12481.
    Follows: the authors' code of a later project (LorisGaven/MAGELLAN), which we did not run. That has no
    relabelling, which is our own reading. Also ours are the critic's frozen inputs, the target entropy, and
    probabilities that are normalised token by token.

    Attributes:
        learning_rate: The actor's, or a schedule. By default 1e-4, and 30 times that for `shampoo`.
        critic_rate: The learning rate of the critic, and of alpha.
        gradient_steps: The actor's, in each update.
        critic_steps: The critic's, before each of those. They cost far less.
        critic_warmup: The first updates train only the critic.
        batch_size: Transitions in each step.
        buffer: How many of the latest transitions are kept.
        n_step: A transition spans up to so many of an agent's decisions.
        entropy_coef: alpha, the temperature, or where its tuning starts.
        target_entropy: What tuning aims at. By default half the log of the number of legal actions.
        target_rate: The share of the way to the critic that its target goes at each step.
    """

    off_policy: ClassVar = True

    learning_rate: Schedule | None = None
    optimizer: OptimizerKind = "adam"
    critic_rate: PositiveFloat = 1e-4
    critic_hidden: tuple[PositiveInt, ...] = (1024, 1024)
    gamma: Fraction = 0.99
    n_step: PositiveInt = 3
    gradient_steps: PositiveInt = 1
    critic_steps: PositiveInt = 1
    critic_warmup: NonNegativeInt = 10
    batch_size: PositiveInt = 256
    buffer: PositiveInt = 20_000
    entropy_coef: PositiveFloat = exp(-3)
    tune_entropy_coef: bool = True
    target_entropy: float | None = None
    target_rate: Fraction = 0.005
    max_grad_norm: NonNegativeFloat = 1.0

    @property
    def needs(self) -> Set[str]:
        """The first keeps the starting weights, and the second lists the actions where an episode was cut off."""
        return {"ref_logprob", "next_legal"}

    def build(self) -> None:
        if not all((isinstance(self.policy, HasStates), knows_probabilities(self.policy))):
            raise SparringError(
                "sac-glam trains a language model in choose mode, without a history. For a network, use sac."
            )
        self.learning_rate = self.learning_rate or default_rate(self.policy, self.optimizer, for_language_model=1e-4)
        self.model, self.replay = self.build_model(self.policy, self.optimizer), PromptBuffer(self.buffer)
        self._features: dict[Prompt, Tensor] = {}  # [actions, width], of weights that never change
        self._logprobs: dict[Prompt, Tensor] = {}  # [actions], until the actor's next step
        [blank] = self._inputs([Prompt((0,), ("?",))])
        self.critic = AgentMLP(blank.shape[1], 1, MLPShape(self.critic_hidden), self.rng, gain=0.0)
        self.critic.standardize(blank)  # so that a checkpoint's scale has a place to go
        self.target, self.temperature = TargetNetwork(self.critic), Temperature(self.entropy_coef)
        self.critic_optimizer, self.temperature_optimizer = self.adam(self.critic), self.adam(self.temperature)

    def learn(self, steps: Steps) -> Metrics:
        first = not self.replay.transitions
        self.replay.transitions.extend(transitions_of(steps, self.gamma, self.n_step))
        if not self.replay.transitions:
            return {}
        kept = self.replay.prompts()
        self._features, self._logprobs = {key: x for key, x in self._features.items() if key in kept}, {}
        if first:  # the prompts of one game look almost alike
            for network in (self.critic, self.target.copy):
                network.standardize(torch.cat(self._inputs([*kept])))  # type: ignore[operator]
        metrics = []
        for _ in range(self.gradient_steps):
            metrics += [self._fit_critic(self._batch()) for _ in range(self.critic_steps)]
            if self.updates >= self.critic_warmup:
                metrics.append(self._fit_actor([transition.prompt for transition in self._batch()]))
        return mean_metrics(metrics)

    def _batch(self) -> list[Transition]:
        transitions = self.replay.transitions
        return [
            transitions[x] for x in torch.randint(len(transitions), (self.batch_size,), generator=self.rng).tolist()
        ]

    def _fit_critic(self, batch: Sequence[Transition]) -> dict[str, float]:
        values = self._soft_values([*dict.fromkeys(x.after for x in batch if x.after)])
        y = torch.tensor([x.reward + x.discount * values[x.after] if x.after else x.reward for x in batch])
        inputs = self._inputs([transition.prompt for transition in batch])
        q = _q(self.critic, torch.stack([own[x.action] for own, x in zip(inputs, batch, strict=True)]))
        loss = (q - y).square().mean()
        loss.backward()
        self.critic_optimizer.step(self.critic_rate, self.max_grad_norm)
        self.target.soft_update(self.target_rate)
        return {"value": q.mean().item(), "value_loss": loss.item()}

    @torch.no_grad()
    def _soft_values(self, prompts: Sequence[Prompt]) -> dict[Prompt, float]:
        if new := [prompt for prompt in prompts if prompt not in self._logprobs]:
            rows = self._each_action(new)
            totals = np.bincount(np.repeat(np.arange(len(rows)), token_counts(rows)), logprobs(self.model, rows))
            self._logprobs |= zip(new, torch.from_numpy(totals).split([len(x.legal) for x in new]), strict=True)
        if not prompts:
            return {}
        logprob = torch.cat([self._logprobs[prompt] for prompt in prompts])
        terms = logprob.exp() * (_q(self.target, torch.cat(self._inputs(prompts))) - self.temperature.alpha * logprob)
        return {
            x: own.sum().item() for x, own in zip(prompts, terms.split([len(x.legal) for x in prompts]), strict=True)
        }

    def _fit_actor(self, batch: Sequence[Prompt]) -> dict[str, float]:
        """The loss is a sum over actions, each of which is a row. So any split into micro-batches will do."""
        prompts, alpha = [*dict.fromkeys(batch)], self.temperature.alpha
        shares = torch.tensor([batch.count(prompt) / len(batch) for prompt in prompts for _ in prompt.legal])
        with torch.no_grad():
            q = _q(self.critic, torch.cat(self._inputs(prompts)))

        def loss_fn(part: MicroBatch) -> tuple[Tensor, dict[str, float]]:
            rows, row = torch.from_numpy(part.rows).unique(return_inverse=True)
            logprob = torch.zeros(len(rows)).index_add(0, row, part.logprob.float().cpu())
            mass = shares[rows] * logprob.exp()
            loss = (mass * (alpha * logprob - q[rows])).sum()
            return loss, {"loss": loss.item(), "entropy": -(mass * logprob).sum().item()}

        measured = self.model.forward_backward(self._each_action(prompts), loss_fn).metrics
        norm, self._logprobs = self.model.optim_step(self.current_rate(), self.max_grad_norm), {}
        if self.tune_entropy_coef:
            usual = np.log([len(prompt.legal) for prompt in batch]).mean() / 2
            target = usual if self.target_entropy is None else self.target_entropy
            self.temperature.loss(torch.tensor(measured["entropy"]), target).backward()
            self.temperature_optimizer.step(self.critic_rate, 0.0)
        return {"loss": measured["loss"], "entropy_coef": alpha, "grad_norm": norm}

    def _each_action(self, prompts: Sequence[Prompt]) -> Steps:
        """A row for each legal action of each prompt."""
        rows = [{"prompt_tokens": x.tokens, "legal": x.legal, "action": action} for x in prompts for action in x.legal]
        return self.policy.encode_actions(Steps([{"episode": 0, "reward": 0.0, **row} for row in rows]))

    def _inputs(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """For each, [actions, width]: the hidden state after the prompt, and the mean over each action's tokens."""
        if new := [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._features]:
            assert self.context.weights
            rows = self._each_action(new)
            with self.context.weights.scoring_as_reference():
                case, states = self.policy.hidden_states(rows, layer=-1, per_token=True)
            each = torch.from_numpy(states[case]).split(token_counts(rows).tolist())
            inputs = torch.stack([torch.cat([own[0], own[1:].sum(0) / max(len(own) - 1, 1)]) for own in each])
            self._features |= zip(new, inputs.split([len(prompt.legal) for prompt in new]), strict=True)
        return [self._features[prompt] for prompt in prompts]


def _q(critic: Any, inputs: Tensor) -> Tensor:
    return critic(inputs, inputs.new_zeros(len(inputs)))[0, :, 0]


def transitions_of(steps: Steps, gamma: float, n_step: int) -> Iterator[Transition]:
    """The n-step transitions of the rows whose next state is known. A truncated episode is bootstrapped."""
    if "legal" not in steps or steps.arrow["legal"].null_count:
        raise SparringError("sac-glam sums over the legal actions, and this game does not list them.")
    chain = Chain.of(steps)
    names = ("prompt_tokens", "legal", "action", "reward", "next_prompt_tokens", "next_legal")
    rows, ended = steps.arrow.select([x for x in names if x in steps]).to_pylist(), terminal_rows(steps, chain)
    for order in chain.split():
        own, last = [rows[index] for index in order], rows[order[-1]]
        prompts: list[Prompt | None] = [Prompt(tuple(row["prompt_tokens"]), tuple(row["legal"])) for row in own]
        if ended[order[-1]]:
            prompts.append(None)
        elif last.get("next_prompt_tokens") and last.get("next_legal"):
            prompts.append(Prompt(tuple(last["next_prompt_tokens"]), tuple(last["next_legal"])))
        for start, (prompt, row) in enumerate(zip(prompts[:-1], own, strict=False)):
            assert prompt
            end = min(start + n_step, len(prompts) - 1)
            reward = sum(gamma**delay * later["reward"] for delay, later in enumerate(own[start:end]))
            yield Transition(prompt, prompt.legal.index(row["action"]), reward, gamma ** (end - start), prompts[end])


class PromptBuffer:
    """The latest transitions. A checkpoint holds each prompt once."""

    def __init__(self, capacity: int) -> None:
        self.transitions: deque[Transition] = deque(maxlen=capacity)

    def prompts(self) -> dict[Prompt, int]:
        """Each distinct one, with a number."""
        distinct = dict.fromkeys(prompt for x in self.transitions for prompt in (x.prompt, x.after) if prompt)
        return {prompt: number for number, prompt in enumerate(distinct)}

    def state_dict(self) -> dict[str, Any]:
        numbers = self.prompts()
        rows = [
            [numbers[x.prompt], x.action, x.reward, x.discount, x.after and numbers[x.after]] for x in self.transitions
        ]
        return {"prompts": [*numbers], "transitions": rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        prompts = [Prompt(tuple(tokens), tuple(legal)) for tokens, legal in state["prompts"]]
        self.transitions.clear()
        for prompt, action, reward, discount, after in state["transitions"]:
            self.transitions.append(
                Transition(prompts[prompt], action, reward, discount, None if after is None else prompts[after])
            )
