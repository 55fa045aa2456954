"""Saving and loading a build's folder."""

import shutil
from pathlib import Path

from mcu_core.base import limits
from mcu_core.base.errors import BuildError, warn
from mcu_core.base.paths import given_path
from mcu_core.model.build_data import BuildData
from mcu_core.storage import atomic
from mcu_core.storage.manifest import (
    COMPILE_AGAIN,
    FILE_NAME,
    Manifest,
    NewerFormatError,
    digest,
)


def load_build(root: Path) -> BuildData:
    """Reads a saved build, and checks every file against the manifest."""
    if root.name == FILE_NAME and given_path(root, BuildError).is_file():
        root = root.parent
    total = 0

    def read(path: str, sha256: str) -> bytes:
        nonlocal total
        file = root / path
        if not file.is_file():
            raise BuildError(f"{file} is missing from the build. {COMPILE_AGAIN}")
        total += file.stat().st_size
        limits.check_size(root, total, limits.MAX_BUILD_BYTES, BuildError, COMPILE_AGAIN)
        data = file.read_bytes()
        if digest(data) != sha256:
            raise BuildError(f"{file} was edited or truncated after the compile. {COMPILE_AGAIN}")
        return data

    try:
        with atomic.locked(root.resolve().parent):
            return _read_manifest(root).to_build(read)
    except OSError as error:
        raise BuildError(f"Cannot read the build {root}: {error.strerror}.") from None


def _read_manifest(folder: Path, verify: bool = True) -> Manifest:
    path = folder / FILE_NAME
    if not path.is_file():
        cause = f"has no {FILE_NAME}" if folder.is_dir() else "is not a folder"
        raise BuildError(f"{folder} {cause}. Name a folder that `mcu compile` wrote.")
    limits.check_size(
        path, path.stat().st_size, limits.MAX_MANIFEST_BYTES, BuildError, COMPILE_AGAIN
    )
    return Manifest.parse(path.read_bytes(), str(path), verify)


def check_destination(folder: Path) -> set[str] | None:
    """The files that saving here would replace. Raises if the folder is not ours to replace.

    The result is None for a build whose manifest is too damaged to list its files.
    """
    with atomic.writing(folder, BuildError):
        if Path.cwd().is_relative_to(folder.resolve()):
            raise BuildError(f"{folder} holds the current folder. Save to a folder of its own.")
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return set()
        try:
            return {FILE_NAME, *_read_manifest(folder, verify=False).paths()}
        except BuildError as error:
            if _holds_saved_graph(folder) and not isinstance(error, NewerFormatError):
                return None
    raise BuildError(
        f"{folder} exists and is not a build that this mcuflow can read, so it was left "
        "alone. Choose a new or empty folder."
    )


def _holds_saved_graph(folder: Path) -> bool:
    """Every build has one of these pairs of files."""
    return any(
        all((folder / "graphs" / f"{stage}.{suffix}").is_file() for suffix in ("json", "npz"))
        for stage in ("float", "integer")
    )


def save_build(build: BuildData, folder: Path) -> Path:
    files = {path: data for artifact in build.artifacts for path, data in artifact.files.items()}
    files[FILE_NAME] = Manifest.of(build).to_bytes()
    check_destination(folder)
    destination = folder.resolve()
    with atomic.writing(folder, BuildError), atomic.draft_of(destination, is_folder=True) as draft:
        atomic.remove_abandoned_drafts(destination.parent)
        for path, data in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_bytes(data)
        with atomic.locked(destination.parent):
            replaced = check_destination(folder)
            if replaced is None:
                replaced = set(files)
                _warn_of_unlisted_files(folder, replaced)
            if destination.exists():
                _keep_other_files(destination, draft, replaced)
                shutil.copymode(destination, draft)
                atomic.exchange(draft, destination)
            else:
                draft.rename(destination)
    return folder


def _warn_of_unlisted_files(folder: Path, replaced: set[str]) -> None:
    """Without a manifest, nothing tells the old build's files from the user's, so both stay."""
    subfolders = {path.partition("/")[0] for path in replaced if "/" in path}
    found = (path for name in subfolders for path in (folder / name).rglob("*") if path.is_file())
    kept = sorted({path.relative_to(folder).as_posix() for path in found} - replaced)
    if kept:
        warn(
            f"The old manifest of {folder} was damaged, so these files were kept, though the new "
            f"build does not use them: {', '.join(kept)}. Delete those that are not yours."
        )


def _keep_other_files(old: Path, new: Path, replaced: set[str]) -> None:
    """Copies over what the user put in the old build's folder, such as results and reports."""
    for path in old.rglob("*"):
        relative = path.relative_to(old)
        if relative.as_posix() in replaced:
            continue
        if path.is_dir() and not path.is_symlink():
            if not any(path.iterdir()):
                (new / relative).mkdir(parents=True, exist_ok=True)
        elif (new / relative).exists():
            raise BuildError(f"{path} is not part of the old build, and is in the way. Move it.")
        else:
            (new / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, new / relative, follow_symlinks=False)
