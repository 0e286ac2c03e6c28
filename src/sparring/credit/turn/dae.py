import numpy as np

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import Formula, Fraction, with_settings
from sparring.tables import Floats, Ints, Steps, sum_by


@with_settings
class DAE(Formula):
    """Direct advantage estimation: a least-squares split of each return into value, skill and luck.

        G_t = V(s_t) + sum over k >= t of gamma^(k-t) * (A(s_k, a_k) + L_k)

    Tables for V, A and L are fitted by least squares, with A averaging 0 under the policy (`logprob`), and L over the
    outcomes that were seen. An action that was never taken has A = 0. Other agents' actions count as luck. It also
    gives the columns `luck` and `fitted_value`. With `luck` off, L is 0, which is right only on-policy or where
    nothing is random.

    Paper: off-policy direct advantage estimation, "Skill or Luck?", arXiv:2402.12874.
    Follows: our own reading of the abstract for the fit. The identity is standard.
    """

    needs = ("observation", "action", "logprob")
    gamma: Fraction = 1.0
    luck: bool = True

    def advantages(self, steps: Steps) -> dict[str, Floats]:
        chain, role = Chain.of(steps), ("policy", "game", "agent")
        state, choice = steps.ids(*role, "observation"), steps.ids(*role, "observation", "action")
        probability = np.maximum(maths.mean(np.exp(steps["logprob"]), choice), 1e-12) / maths.count(choice)
        weight = probability / maths.total(probability, state)  # of each row, in the policy's mean over its state
        reward = steps["reward"].astype(np.float64)
        if self.luck:
            # Then the fit is exact: it is the value of the policy in the game as the table shows it.
            value = self._solve(chain, state, weight, reward)[state]
            outcome = reward + self.gamma * chain.following(value)
            q = maths.mean(outcome, choice)
        else:
            outcome = q = self._fit(chain, state, choice, weight, reward)[choice]
        value = maths.total(weight * q, state)
        return {"advantage": maths.centre(q, state, weight), "luck": outcome - q, "fitted_value": value}

    def _solve(self, chain: Chain, state: Ints, weight: Floats, reward: Floats) -> Floats:
        from scipy.sparse import csc_array, eye_array
        from scipy.sparse.linalg import spsolve

        size = state.max() + 1
        transitions = csc_array((weight * ~chain.last, (state, chain.following(state))), shape=(size, size))
        return spsolve(eye_array(size, format="csc") - self.gamma * transitions, np.bincount(state, weight * reward))

    def _fit(self, chain: Chain, state: Ints, choice: Ints, weight: Floats, reward: Floats) -> Floats:
        """Q = V + A for each choice. Fitting Q, with V as its mean under the policy, keeps the constraint."""
        from scipy.sparse.linalg import LinearOperator, lsqr

        def returns(q: Floats) -> Floats:
            value = maths.total(weight * q[choice], state)
            return value + chain.sums(q[choice] - value, self.gamma)

        def adjoint(errors: Floats) -> Floats:
            earlier = chain.backwards().sums(errors, self.gamma)
            return sum_by(choice, earlier + weight * maths.total(errors - earlier, state))

        operator = LinearOperator((len(state), choice.max() + 1), returns, adjoint, dtype=np.float64)
        return lsqr(operator, chain.sums(reward, self.gamma), atol=1e-14, btol=1e-14, iter_lim=10_000)[0]
