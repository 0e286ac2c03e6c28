"""Show what each part of prefix sharing contributes, by adding the parts one at a time.

    python benchmarks/contributions.py [WORKLOAD...]

LoRA is on the top 4 layers throughout, since only the output of frozen layers can be cached.
"""

import sys

from sparring_side import Trainer
from workloads import WORKLOADS

from sparring.policies.lm.engines.base import Features
from sparring.policies.lm.engines.padded import Padded


def one_decision_at_a_time(policy):
    """The padded engine already scores identical prompts once. This keeps it from seeing them together."""
    act, score = policy.act, policy.score

    def act_alone(requests):
        for request in requests:
            policy._local_actor.forget()
            yield from act([request])

    def score_alone(steps, **options):
        start = 0
        for row in range(len(steps)):
            [scores] = score(steps.take([row]), **options)
            yield scores._replace(positions=scores.positions + start)
            start += len(scores.positions)

    policy.act, policy.score = act_alone, score_alone


class PaddedWithoutHead(Padded):
    def _forward(self, contexts):
        tokens, mask = self._pad([context.tokens for context in contexts], left=False)
        width = tokens.shape[1]
        rows = [range(i * width + len(c.prompt) - 1, i * width + len(c.tokens)) for i, c in enumerate(contexts)]
        hidden = self.model.base_model(input_ids=tokens, attention_mask=mask, use_cache=False).last_hidden_state
        return Features(contexts, rows, hidden.flatten(0, 1), self.model.get_output_embeddings())


def head_where_scored(policy):
    tokens, kv, _ = policy._trainable.budgets
    policy._trainable.engine = PaddedWithoutHead(policy._model.network, tokens, kv, float("inf"))


def plain_generation(policy):
    policy._trainable.engine.generate = policy._trainable.engine._padded.generate


# Each stage: the policy's settings, a change to make to it, and whether it applies to games and to free text.
STAGES = {
    "plain rows": ({"tuned": False}, one_decision_at_a_time, True, False),
    "+ identical prompts once": ({"tuned": False}, None, True, True),
    "+ head only where scored": ({"tuned": False}, head_where_scored, True, True),
    "+ prefix trees": ({"trunk_cache_mb": 0}, plain_generation, True, True),
    "+ shared KV cache": ({"trunk_cache_mb": 0}, None, False, True),
    "+ trunk cache": ({}, None, True, True),
}


def seconds(workload, settings, change, for_games, for_text):
    if not (for_games if workload.game else for_text):
        return "-"
    trainer = Trainer(workload, layers=4, **settings)
    if change:
        change(trainer.policy)
    if workload.game and not settings:
        trainer.update(1)  # to fill the trunk cache
    return f"{trainer.update(1)[0]:.2f}"


def main(names):
    print("| seconds per update | " + " | ".join(names) + " |\n" + "|---" * (len(names) + 1) + "|")
    for title, stage in STAGES.items():
        print(f"| {title} | " + " | ".join(seconds(WORKLOADS[name], *stage) for name in names) + " |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["kuhn", "tic-tac-toe", "free-text"])
