"""Integrity of stored policies: the hashes of their files, and links to what they depend on.

A checkpoint, an export and a copy each have a `sparring.json`. It lists the files that we wrote there, the other stored
policies that they need, such as an adapter's base, and the user's files that their settings name. Folders of release
0.1.0 have no such list, and name what they need by absolute paths.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from sparring.core.io import PARTIAL, write_json
from sparring.core.specs import each_text, file_in, files_named, texts_in, with_file
from sparring.core.user_files import code_hash, file_hash, source_of
from sparring.runs.workspace import CONTENTS, INPUTS, STAGE, Damaged, absolute, files_in, read_record, read_stored

VERSION = 1
MANIFEST, ADAPTER = "checkpoint.json", "adapter_config.json"
RECORD = "sparring-run.json"
CARD, CARD_MARK = "README.md", "<!-- Exported by Sparring. -->"
FIRST_RELEASE = "release-0.1.0"  # where a run or an export keeps the weights of that release that it replaced
IF_MOVED = (
    "Release 0.1.0 stored absolute paths. If the project has moved, link its old path to the new one, and resume each "
    "run once."
)
NAMING = {MANIFEST: "policy", "scorer.json": "scorer", ADAPTER: "base_model_name_or_path"}  # may name a model
_UNLISTED = (  # all that release 0.1.0, which kept no list, wrote into a checkpoint or an export
    "checkpoint.json learner.json learner.safetensors lanes.json pool.json strategies.json logits.json table.json "
    "network.json network.safetensors scorer.json head.json values.json adapter_config.json adapter_model.safetensors "
    "config.json generation_config.json model.safetensors model-*-of-*.safetensors model.safetensors.index.json "
    "tokenizer.json tokenizer.model tokenizer_config.json chat_template.jinja special_tokens_map.json "
    "added_tokens.json vocab.json merges.txt"
)
_UNLISTED_PLACES = re.compile(r"(roles/[\w-]+/)?(scorer/)?[^/]+")
_FOR_A_RESUME = ("learner.*", "shard-*-model-*-of-*.safetensors")
_NOT_FOR_PLAY = (".*", CONTENTS, *_FOR_A_RESUME, "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx", "*.h5")


class Hashed(NamedTuple):
    path: Path
    sha256: str


class Link(BaseModel):
    """A dependency that a setting calls `name`. `path` is relative to the folder that keeps the link."""

    name: str
    path: str
    sha256: str

    @property
    def is_module(self) -> bool:
        return self.path.endswith(".py") and not self.name.lower().endswith(".py")

    @classmethod
    def to(cls, name: str, target: Hashed, folder: Path) -> "Link":
        """A link from `folder`, which holds once staged work has been moved into place."""
        relative = os.path.relpath(_unstaged(target.path), _unstaged(folder))
        return cls(name=name, path=Path(relative).as_posix(), sha256=target.sha256)

    def copy_in(self, folder: Path) -> Path:
        """The copy of a stored policy, checked. If that is lost, the original will do while it is unchanged."""
        copy = absolute(folder / self.path)
        for path in (copy, absolute(folder.resolve() / self.path), absolute(self.name)):
            if has_digest(path, self.sha256):
                return path
        raise Damaged(f"{folder} stands on {self.name}, and its copy {copy} is missing or was changed. Restore it.")

    def source_in(self, folder: Path) -> Path | None:
        """The user's file, whether it has moved with the folder or stayed behind. An unchanged one is preferred."""
        imported = source_of(self.name) if self.is_module else None
        places = dict.fromkeys([absolute(folder / self.path), imported or absolute(self.name)])
        found = [path for path in places if files_named(path)]
        if len(found) > 1:
            found.sort(key=lambda path: source_hash(path) != self.sha256)
        return found[0] if found else None


class Links(BaseModel):
    """A folder's dependencies.

    Attributes:
        inputs: Stored policies, of which it has copies.
        sources: The user's code and data, which stay where they are.
    """

    inputs: list[Link] = []
    sources: list[Link] = []

    def copies(self, folder: Path) -> dict[str, str]:
        return {link.name: str(link.copy_in(folder)) for link in self.inputs}

    def rebased(self, table: Any, folder: Path) -> Any:
        """Settings in which each of the user's files is named where it is now."""
        links = {link.name: link for link in self.sources if not link.is_module}

        def rebase(text: str) -> str:
            link = links.get(file_in(text) or text)
            path = link.source_in(folder) if link else None
            return with_file(text, path) if link and path and path.resolve() != absolute(link.name).resolve() else text

        return each_text(table, rebase)

    def changed_sources(self, folder: Path) -> list[Path]:
        found = ((link, link.source_in(folder)) for link in self.sources)
        return sorted({path for link, path in found if path and source_hash(path) != link.sha256})


class Contents(Links):
    """What `sparring.json` holds."""

    files: dict[str, str]  # their hashes, by their paths


def write_contents(folder: Path, files: list[Path], links: Links) -> None:
    hashes = {file.as_posix(): _hash(folder / file) for file in files}
    write_json(folder / CONTENTS, {"version": VERSION, **links.model_dump(), "files": hashes})


def contents_of(folder: Path) -> tuple[Path, Contents]:
    """The list that covers a folder, which may be a part of a checkpoint, and the folder that keeps it."""
    folder = absolute(folder)
    for home in _homes(folder):
        if (home / CONTENTS).is_file() and (home == folder or (home / MANIFEST).is_file()):
            return home, read_record(home / CONTENTS, Contents, VERSION)
    return folder, Contents(files={})


def written_files(folder: Path) -> list[Path]:
    """The files that we wrote into a checkpoint, an export or a copy. The list of them comes last."""
    try:
        names = [*read_record(folder / CONTENTS, Contents, VERSION).files]
    except Damaged:
        found = [file for file in files_in(folder) if _UNLISTED_PLACES.fullmatch(file.as_posix())]
        names = [str(file) for file in found if any(fnmatch(file.name, x) for x in _UNLISTED.split())]
    paths = [absolute(folder / name) for name in names]
    return [*(path for path in paths if path.is_relative_to(absolute(folder))), folder / CONTENTS]


def check_whole(folder: Path) -> None:
    """Raise `Damaged` unless each file is as we wrote it. Without a list, that only shows in JSON."""
    home, contents = contents_of(folder)
    for name, expected in contents.files.items():
        if not (home / name).is_file():
            raise Damaged(f"{home / name} is missing.")
        if _hash(home / name) != expected:
            raise Damaged(f"{home / name} is damaged: it has changed since it was written.")
    if not contents.files:
        for file in written_files(folder):
            if file.suffix == ".json" and file.name != CONTENTS:
                read_stored(file)


def located(names: Any, folder: Path) -> Any:
    """A name or settings from a file in `folder`, with each stored policy named by the folder's own copy of it."""
    home, contents = contents_of(folder)
    if not contents.files and _is_of_first_release(folder):
        return each_text(names, named_then)
    links = {link.name: link for link in contents.inputs}
    return each_text(names, lambda name: str(links[name].copy_in(home)) if name in links else name)


def relocated(table: Any, folder: Path) -> Any:
    """As `located`, with the user's files also named where they are now."""
    home, contents = contents_of(folder)
    return located(contents.rebased(table, home), folder)


def named_then(name: str) -> str:
    """Where the thing is now that release 0.1.0, which took no copies and no hashes, called by this path."""
    path = Path(name)
    if not path.is_absolute():
        return name
    checkpoint = next((x for x in _homes(path) if x.parent.name == "checkpoints" and x.name.isdecimal()), None)
    home = checkpoint.parent.parent if checkpoint else path
    set_aside = home / FIRST_RELEASE / path.relative_to(home)
    if os.path.exists(set_aside):  # noqa: PTH110
        return str(set_aside)
    if checkpoint and (home / RECORD).is_file():
        replaced = int(checkpoint.name) not in read_stored(home / RECORD).get("kept", ())
    else:
        replaced = is_export(path) and (path / CONTENTS).exists()
    if replaced:
        raise Damaged(f"Work of release 0.1.0 stands on {name}, which has been replaced since. Put the old one back.")
    if checkpoint and not checkpoint.exists():
        raise Damaged(f"There is no checkpoint {checkpoint}. {IF_MOVED}")
    return name


def is_export(folder: Path) -> bool:
    card = folder / CARD
    return os.path.isfile(card) and CARD_MARK.encode() in card.read_bytes()  # noqa: PTH113


def is_stored_policy(path: Path) -> bool:
    """Whether it is a checkpoint, the folder of a model or an adapter, or a strategy table."""
    files = [path / name for name in (MANIFEST, ADAPTER, "config.json")]
    return any(os.path.isfile(file) for file in (path, *files) if file.suffix.lower() == ".json")  # noqa: PTH113


def policy_files(path: Path) -> dict[str, Path]:
    """The files that a stored policy needs in order to play, by their names in a copy."""
    if path.is_file():
        return {path.name: path}
    home, contents = contents_of(path)
    if contents.files and ((home / MANIFEST).is_file() or home.parent.name == INPUTS):
        files = [home / name for name in contents.files if (home / name).is_relative_to(path)]
    elif (path / MANIFEST).is_file():
        files = [path / file for file in files_in(path)]
    else:
        files = [file for file in (*path.iterdir(), *path.glob("additional_chat_templates/*")) if file.is_file()]
    needed = sorted(file for file in files if not any(fnmatch(file.name, x) for x in _NOT_FOR_PLAY))
    return {file.relative_to(path).as_posix(): file for file in needed}


def names_in(path: Path) -> Iterator[str]:
    """The texts in a stored policy's files that may name another which it depends on."""
    for file in policy_files(path).values():
        if file.name in NAMING:
            names = texts_in(read_stored(file).get(NAMING[file.name]))
            yield from (name for name in names if file.name == ADAPTER or Path(name).is_absolute())


def stands_on(path: Path) -> dict[str, Path]:
    """A stored policy's dependencies: the others that it needs, by what it calls them."""
    found = {name: absolute(located(name, path)) for name in names_in(path)} if path.is_dir() else {}
    return {name: other for name, other in found.items() if is_stored_policy(other) and other != path}


def digest(path: Path) -> str:
    """The hash of a stored policy with all its dependencies, wherever it is."""
    hashes = {name: _hash(file) for name, file in policy_files(path).items()}
    return hashlib.sha256(json.dumps([hashes, [*map(digest, stands_on(path).values())]]).encode()).hexdigest()


def source_hash(path: Path) -> str:
    hashes = [code_hash(file) if file.suffix.lower() == ".py" else file_hash(file) for file in files_named(path)]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def has_digest(path: Path, expected: str) -> bool:
    try:
        return is_stored_policy(path) and digest(path) == expected
    except (Damaged, FileNotFoundError):
        return False


def _homes(folder: Path) -> tuple[Path, ...]:
    """Where the checkpoint may be that a folder is part of. The deepest part is roles/NAME/scorer."""
    return folder, *folder.parents[:3]


def _unstaged(path: Path) -> Path:
    return Path(*(part for part in path.parts if part != STAGE))


def _is_of_first_release(folder: Path) -> bool:
    """Whether release 0.1.0 wrote a folder that has no list. A user's model has none either, nor has a draft."""
    folder = absolute(folder)
    ours = is_export(folder) or any((home / MANIFEST).is_file() for home in _homes(folder))
    return ours and not any(part.endswith(PARTIAL) for part in folder.parts)


def _hash(file: Path) -> str:
    """A file's hash. The folders of paths in it do not count, as a worker with its own disk has another root."""
    if file.name in NAMING:
        content = each_text(read_stored(file), lambda text: re.sub("/.*/", "/", text))
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    if file.suffix in (".json", ".jinja", ".txt", ".md"):  # Git may change the ends of their lines
        return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    return file_hash(file)
