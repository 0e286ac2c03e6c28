"""The entry point that `import verl` loads. It registers `sparring-NAME` for each estimator, and `sparring`.

Every one of verl's processes runs this, so no estimator is imported until one is called.
"""

import logging
from functools import partial
from typing import Any


def _advantages(name: str | None, **arguments: Any) -> Any:
    from sparring.bridges.verl_estimator import advantages

    return advantages(name, **arguments)


def _register() -> None:
    from verl.trainer.ppo.core_algos import register_adv_est

    from sparring.core import registry

    register_adv_est("sparring")(partial(_advantages, None))
    for name in registry.names("estimator"):
        register_adv_est(f"sparring-{name}")(partial(_advantages, name))


try:
    _register()
except Exception:
    # verl logs a plug-in's failure at debug level, and much later says only that the estimator is unknown.
    logging.getLogger(__name__).exception("Sparring's estimators could not be registered with verl.")
    raise
