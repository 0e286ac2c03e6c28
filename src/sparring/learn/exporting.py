"""A trained language model as a folder that other tools load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparring.errors import SparringError, extras_explained, listed
from sparring.files import atomic
from sparring.learn.export_card import Origin, write_card
from sparring.policies.loading import MAIN, expand
from sparring.runs import Checkpoint, find_checkpoint
from sparring.runs.contents import stands_on
from sparring.runs.export import ExportFolder
from sparring.runs.inputs import pinning, split_run
from sparring.runs.workspace import LOCK


@dataclass(frozen=True)
class Exported:
    """A model that was written out.

    Attributes:
        path: Its folder.
        update: Of the checkpoint.
        adapter: True for a PEFT adapter, which needs its base model. False for a whole model.
        base_model, revision: What training started from, and its commit if that is on the Hugging Face Hub.
    """

    path: Path
    update: int
    adapter: bool
    base_model: str
    revision: str | None


def export(
    run: str | Path, *, out: str | Path, merge: bool = False, quote_prompt: bool = False, force: bool = False
) -> Exported:
    """Write a run's language model, with its tokenizer and a model card, as a folder that Transformers loads.

    Args:
        run: RUN for its last checkpoint, RUN@best or RUN@120. Of several trained roles, name one: RUN@best(role=NAME).
        out: A new or empty folder.
        merge: Add the adapter to the base model's weights, and write the whole model.
        quote_prompt: Show a prompt from training in the model card, in place of one with placeholders.
        force: Replace an earlier export in `out`. Files of your own there are left alone.
    """
    with pinning({}):  # a run that is still training may save again meanwhile
        origin, folder = _find(str(run)), ExportFolder(out)
    weights = Path(origin.policy["model"])
    with extras_explained(), folder.claimed(force=force), folder.staged() as stage:
        from sparring.policies.lm.standalone import write_standalone

        folder.refuse_to_replace([weights, *stands_on(weights).values()])
        with atomic(stage.path) as scratch:
            model = write_standalone(origin.policy, scratch, merge=merge)
            write_card(scratch, origin, model, quote_prompt=quote_prompt)
        stage.seal(weights, folder.path)
        folder.commit(stage)
    (folder.path / LOCK).unlink(missing_ok=True)  # the folder is to be uploaded as it is
    return Exported(folder.path, origin.checkpoint.update, model.has_adapter, *origin.base)


def _find(run: str) -> Origin:
    name, settings = split_run(run)
    if settings.keys() - {"role"}:
        raise SparringError(f"A model is exported as it was trained, so {name} takes no setting but `role`.")
    if not (checkpoint := find_checkpoint(name)):
        raise SparringError(f"There is no run folder {name}. Give RUN, RUN@best or RUN@120.")
    policy = expand(Path(run))
    _check_language_model(policy, name)
    return Origin(checkpoint, str(settings.get("role") or _trained_role(checkpoint)), policy)


def _check_language_model(policy: dict[str, Any], name: str) -> None:
    if policy["kind"] == "roles":
        roles = sorted(set(policy["agents"].values()))
        raise SparringError(f"{name} trained the roles {listed(roles)}. Name one: '{name}(role={roles[0]})'.")
    if policy["kind"] != "hf":
        what = "a scorer that steers a frozen policy" if "scorer" in policy else f"a {policy['kind']}"
        raise SparringError(
            f"{name} trained {what}, and only a language model that plays can be exported. "
            "To use it, name the run wherever a policy is asked for."
        )


def _trained_role(checkpoint: Checkpoint) -> str:
    if "config" not in checkpoint.manifest:
        raise SparringError(f"{checkpoint.path} is a part of a checkpoint. Write RUN(role={checkpoint.path.name}).")
    roles = checkpoint.manifest["config"].get("roles", {})
    return next((name for name, role in roles.items() if role["train"]), MAIN)
