"""A trained language model as a folder that other tools load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparring.errors import SparringError, extras_explained, listed
from sparring.files import atomic, remove
from sparring.learn.export_card import CARD, MARK, Origin, write_card
from sparring.policies.loading import MAIN, expand
from sparring.runs import Checkpoint, find_checkpoint
from sparring.specs import split_call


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


def export(run: str | Path, *, out: str | Path, merge: bool = False, force: bool = False) -> Exported:
    """Write a run's language model, with its tokenizer and a model card, as a folder that Transformers loads.

    Args:
        run: RUN for its last checkpoint, RUN@best or RUN@120. Of several trained roles, name one: RUN@best(role=NAME).
        out: A new or empty folder.
        merge: Add the adapter to the base model's weights, and write the whole model.
        force: Replace an earlier export in `out`.
    """
    origin, folder = _find(str(run)), Path(out).expanduser()
    _check_free(folder, origin, force=force)
    with extras_explained():
        from sparring.policies.lm.standalone import write_standalone

        with atomic(folder.resolve()) as scratch:
            model = write_standalone(origin.policy, scratch, merge=merge)
            write_card(scratch, origin, model)
            remove(folder.resolve())  # only now, so that a failure leaves the earlier export as it was
    return Exported(folder, origin.checkpoint.update, model.has_adapter, *origin.base)


def _find(run: str) -> Origin:
    name, settings = split_call(run)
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


def _check_free(folder: Path, origin: Origin, *, force: bool) -> None:
    """Even `force` only ever replaces an export."""
    if folder.exists() and not folder.is_dir():
        raise SparringError(f"{folder} is a file. A model needs a folder.")
    if not any(folder.glob("*")):
        return
    if not ((folder / CARD).is_file() and MARK.encode() in (folder / CARD).read_bytes()):
        raise SparringError(f"{folder} is not empty, and holds no export. Choose a new or empty folder.")
    if not force:
        raise SparringError(f"{folder} already holds an export. Choose another --out, or pass --force to replace it.")
    for needed in (origin.checkpoint.path, Path(origin.base[0]), Path.cwd(), *folder.glob(".git")):
        if needed.exists() and needed.resolve().is_relative_to(folder.resolve()):
            raise SparringError(f"--force would delete {needed}, which is still needed. Choose another --out.")
