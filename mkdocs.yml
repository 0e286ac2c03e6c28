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
  - Train:
      - training.md
      - language-models.md
      - roles.md
      - compare.md
      - reports.md
      - export.md
      - workers.md
      - accelerate.md
  - Games and agents:
      - games-and-policies.md
      - own-game.md
      - tasks.md
      - your-code.md
      - adapters.md
      - api-models.md
  - Credit assignment:
      - estimators.md
      - audit.md
      - logs.md
      - bridges.md
  - Cooperation:
      - cooperation.md
      - negotiation.md
      - markets.md
      - group-games.md
  - Networks, teams and data:
      - networks.md
      - teams.md
      - varying-teams.md
      - data.md
      - demonstrations.md
      - offline.md
      - fine-tuning.md
  - Steer:
      - steering.md
      - scorers.md
      - search.md
      - language-scorer.md
  - Evaluate and rate:
      - eval.md
      - rating.md
      - arena.md
      - rrps.md
  - Reference:
      - commands.md
      - api.md
      - methods.md
      - catalogue.md
      - formats.md
      - limits.md
      - benchmarks.md
  - Contribute:
      - extending.md
      - architecture.md
