from statistics import fmean

from sparring.core.errors import SparringError
from sparring.learn.algorithms.base import Learner, Metrics, configurable
from sparring.policies.linucb import LinUCB
from sparring.tables import Steps


@configurable
class LinUCBLearner(Learner):
    """Fits the policy `linucb` by ridge regression of each action's immediate reward on its features.

        M_a += x_a x_a',  b_a += reward * x_a,  for the action a of each row

    It is a bandit, and gives an action no credit for later rewards.

    Paper: MACE, arXiv:2607.11250.
    Follows: a summary of the paper. The models change after each batch, and not after each decision.
    """

    def build(self) -> None:
        if not isinstance(self.policy, LinUCB):
            raise SparringError("The learner linucb trains the policy of that name. Set policy=linucb.")

    def learn(self, steps: Steps) -> Metrics:
        rows = [(row["agent"], row["action"], row["action_features"], row["reward"]) for row in steps.rows()]
        errors, uncertainties = [], []
        for *choice, reward in rows:
            mean, uncertainty = self.policy.estimate(*choice)
            errors.append((reward - mean) ** 2)
            uncertainties.append(uncertainty)
        for row in rows:
            self.policy.observe(*row)
        return {"loss": fmean(errors), "uncertainty": fmean(uncertainties)}
