site_name: Sparring
site_description: Train, steer and rate agents in multi-turn, multi-agent games, checked against exact answers.
strict: true
use_directory_urls: false  # so that the built pages open from disk
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from elsewhere
nav:
  - index.md
  - Get started:
      - get-started/install.md
      - get-started/kuhn.md
      - get-started/transcripts-to-agent.md
      - get-started/first-audit.md
  - Concepts:
      - concepts/glossary.md
      - concepts/tables.md
      - concepts/one-update.md
      - concepts/language-model-engine.md
      - concepts/chat-templates.md
      - concepts/determinism.md
      - concepts/splits.md
      - concepts/forfeits.md
      - concepts/your-code.md
      - concepts/rating-statistics.md
      - concepts/bridges.md
      - concepts/architecture.md
  - How to train:
      - how-to/training.md
      - how-to/tune-learner.md
      - how-to/warm-start.md
      - how-to/evaluate-in-training.md
      - how-to/invalid-actions.md
      - how-to/resume.md
      - how-to/replace-run.md
      - how-to/disk.md
      - how-to/tracking.md
      - how-to/roles.md
      - how-to/pools.md
      - how-to/compare.md
      - how-to/reports.md
  - How to use language models:
      - how-to/language-models.md
      - how-to/lm-memory.md
      - how-to/fine-tuning.md
      - how-to/export.md
      - how-to/api-models.md
      - how-to/api-cost.md
  - How to bring a task or a game:
      - how-to/tasks.md
      - how-to/task-rewards.md
      - how-to/task-tools.md
      - how-to/simulated-user.md
      - how-to/games-and-policies.md
      - how-to/own-game.md
      - how-to/check-game.md
      - how-to/exact-game.md
      - how-to/own-policy.md
      - how-to/human.md
      - how-to/adapters.md
      - how-to/textarena.md
      - how-to/to-pettingzoo.md
  - How to scale:
      - how-to/workers.md
      - how-to/cluster.md
      - how-to/accelerate.md
  - How to assign credit:
      - how-to/estimators.md
      - how-to/audit.md
      - how-to/logs.md
      - how-to/trl.md
      - how-to/verl.md
  - How to evaluate and rate:
      - how-to/eval.md
      - how-to/rating.md
      - how-to/leaderboard.md
      - how-to/arena.md
      - how-to/arena-resume.md
      - how-to/rrps.md
  - How to train networks and teams:
      - how-to/networks.md
      - how-to/teams.md
      - how-to/varying-teams.md
      - how-to/data.md
      - how-to/demonstrations.md
      - how-to/offline.md
  - How to steer a frozen agent:
      - how-to/steering.md
      - how-to/scorers.md
      - how-to/search.md
      - how-to/language-scorer.md
  - How to study cooperation:
      - how-to/cooperation.md
      - how-to/negotiation.md
      - how-to/markets.md
      - how-to/group-games.md
  - How to extend Sparring:
      - how-to/extending.md
      - how-to/own-estimator.md
      - how-to/own-loss.md
      - how-to/own-learner.md
      - how-to/own-sampler.md
      - how-to/own-scorer.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/recipe-keys.md
      - reference/methods.md
      - reference/catalogue.md
      - reference/columns.md
      - reference/game-interface.md
      - reference/hooks.md
      - reference/formats.md
      - reference/folders.md
      - reference/file-formats.md
      - reference/log-formats.md
      - reference/rating-inputs.md
      - reference/api-errors.md
      - reference/report-signals.md
      - reference/limits.md
  - Results:
      - results/index.md
      - results/training.md
      - results/speed.md
      - results/estimators.md
      - results/ratings.md
      - results/social.md
      - results/networks.md
      - results/steering.md
      - results/libraries.md
