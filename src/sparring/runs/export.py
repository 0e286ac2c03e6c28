"""An export's folder: a model as other tools load it, with its own copy of a local base."""

from pathlib import Path
from typing import Self

from sparring.core.io import read_json, write_json
from sparring.runs.contents import (
    ADAPTER,
    CARD,
    MANIFEST,
    Links,
    has_digest,
    is_export,
    located,
    write_contents,
    written_files,
)
from sparring.runs.inputs import Inputs, keep_first_release
from sparring.runs.workspace import CONTENTS, Workspace, absolute, files_in

_BASE = "base_model_name_or_path"


class ExportFolder(Workspace):
    """The folder of an exported model."""

    holds, doing, instead = "export", "exporting", "Choose another --out, or pass --force to replace it."

    def started(self) -> bool:
        return is_export(self.path)

    def own_files(self) -> list[Path]:
        return [self.path / CARD, *written_files(self.path), *Inputs(self.path).own_files()]

    def commit(self, stage: Self) -> None:
        if self.started() and not (self.path / CONTENTS).exists():
            keep_first_release(self.own_files(), self.path, stage.path)
        super().commit(stage)

    def seal(self, adapter: Path, final: Path) -> None:
        """List the files, and copy the base if they hold the `adapter` and that is on a local one.

        Other tools take the base's name from the adapter, so it names the copy in the `final` folder. Only the user's
        own model keeps its name, which stays right when the export is moved.
        """
        files, links, path = files_in(self.path), Links(), self.path / ADAPTER
        if path.is_file():
            config, name = read_json(path), read_json(adapter / ADAPTER)[_BASE]
            base = absolute(located(name, adapter))
            if base.is_dir():
                links = Inputs(self.path).links(self.path, {name: base})
                [link] = links.inputs
                ours = any(Path(name, file).exists() for file in (CONTENTS, MANIFEST))
                if ours or not has_digest(absolute(name), link.sha256):
                    link.name = str(final / link.path)
                write_json(path, config | {_BASE: link.name})
        write_contents(self.path, files, links)
