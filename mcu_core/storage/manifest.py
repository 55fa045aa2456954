"""`manifest.json`: what a build holds, with a checksum of each file and of itself."""

import hashlib
import json
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel, ValidationError

from mcu_core.base.errors import BuildError
from mcu_core.model.artifacts import Artifact, Fallback
from mcu_core.model.build_data import BuildData
from mcu_core.model.memory_format import TensorSpec
from mcu_core.model.signature import Signature, Structure
from mcu_core.model.targets import Target

FILE_NAME = "manifest.json"
FORMAT = "mcuflow-build"
FORMAT_VERSION = 2
COMPILE_AGAIN = "Restore the build, or compile the model again."


class NewerFormatError(BuildError):
    """A later release wrote the build."""


class ArtifactRecord(BaseModel):
    kind: str
    files: dict[str, str]  # path to SHA-256
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    fallbacks: tuple[Fallback, ...]
    details: dict[str, Any]


class Manifest(BaseModel):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    name: str
    backend: str
    options: dict[str, Any]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arguments: Structure
    result: Structure
    simulators: tuple[str, ...]
    warnings: tuple[str, ...]
    findings: dict[str, list[dict[str, Any]]] = {}
    target: Target
    artifacts: tuple[ArtifactRecord, ...]

    @classmethod
    def of(cls, build: BuildData) -> "Manifest":
        records = [
            ArtifactRecord(
                kind=artifact.kind,
                files={_inside(path): digest(data) for path, data in artifact.files.items()},
                inputs=artifact.inputs,
                outputs=artifact.outputs,
                fallbacks=artifact.fallbacks,
                details=dict(artifact.details),
            )
            for artifact in build.artifacts
        ]
        return cls(
            name=build.name,
            backend=build.backend,
            options=dict(build.options),
            inputs=build.inputs,
            outputs=build.outputs,
            arguments=build.signature.arguments,
            result=build.signature.result,
            simulators=build.simulators,
            warnings=build.warnings,
            findings=dict(build.findings),
            target=build.target,
            artifacts=tuple(records),
        )

    def to_bytes(self) -> bytes:
        document = self.model_dump(mode="json")
        return json.dumps({**document, "checksum": _checksum(document)}, indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, where: str, verify: bool = True) -> "Manifest":
        try:
            document = json.loads(data)
        except (ValueError, RecursionError):
            raise BuildError(f"{where} is truncated or is not JSON. {COMPILE_AGAIN}") from None
        version = document.get("format_version") if isinstance(document, dict) else None
        if not isinstance(version, int) or document.get("format") != FORMAT:
            raise BuildError(f"{where} is not an mcuflow manifest. Name a build's folder.")
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{where} has format version {version}, and this mcuflow reads up to "
                f"{FORMAT_VERSION}. Upgrade mcuflow."
            )
        if document.pop("checksum", None) != _checksum(document) and verify:
            raise BuildError(f"{where} was edited after the compile. {COMPILE_AGAIN}")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise BuildError(
                f"{where} is damaged: {field}: {first['msg']}. {COMPILE_AGAIN}"
            ) from None

    def paths(self) -> list[str]:
        return [_inside(path) for record in self.artifacts for path in record.files]

    def to_build(self, read: Callable[[str, str], bytes]) -> BuildData:
        """`read` takes a path and its SHA-256."""
        artifacts = tuple(
            Artifact(
                record.kind,
                {path: read(_inside(path), sha256) for path, sha256 in record.files.items()},
                record.inputs,
                record.outputs,
                record.details,
                record.fallbacks,
            )
            for record in self.artifacts
        )
        return BuildData(
            name=self.name,
            backend=self.backend,
            target=self.target,
            options=self.options,
            signature=Signature(self.inputs, self.outputs, self.arguments, self.result),
            artifacts=artifacts,
            simulators=self.simulators,
            warnings=self.warnings,
            findings=self.findings,
        )


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(document: dict[str, Any]) -> str:
    return digest(json.dumps(document, sort_keys=True).encode())


def _inside(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or parts[0] == "/" or ".." in parts or set(path) & set("\\:\0"):
        raise BuildError(f"The artifact path {path!r} leads outside the build. {COMPILE_AGAIN}")
    return path
