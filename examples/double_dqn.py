"""Double DQN (arXiv:1509.06461), for a `network` policy whose outputs are its Q-values."""

import torch

from sparring.learn import OffPolicyLearner, Schedule, TargetNetwork, configurable


@configurable
class DoubleDQN(OffPolicyLearner):
    """y = r + gamma * Q_target(s', argmax Q(s')),  loss = (Q(s, a) - y)^2"""

    action_kinds = ("listed",)

    learning_rate: Schedule = 1e-3
    epsilon: Schedule = Schedule(start=1.0, end=0.05, fraction=0.5)
    target_rate: float = 0.02

    def build(self):
        self.policy.temperature = 0.0  # greedy in evaluation, and in the saved policy
        self.target = TargetNetwork(self.policy.module)
        self.optimizer = self.adam(self.policy.module)

    def exploring(self):
        return self.policy.exploring(0.0, epsilon=self.current(self.epsilon))

    def step(self, batch):
        rows = torch.arange(len(batch))
        with torch.no_grad():
            best = self.policy.head(*batch.next_inputs).logits.argmax(-1)  # the online network picks a legal action
            next_q = self.target(batch.next_features, batch.seat)[0, rows, best]  # and the target network values it
        q = self.policy.module(batch.features, batch.seat)[0, rows, batch.action]
        loss = (q - batch.reward - batch.discount * next_q).square().mean()
        self.minimize(self.optimizer, loss)
        self.target.soft_update(self.target_rate)
        return {"loss": loss, "value": q.mean()}
