"""A result's own wheels, as a resolver sees them when another package requires them."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version


@dataclass(frozen=True)
class OwnWheel:
    name: str
    version: str
    """Without its label, so that one lock serves every patch."""
    extras: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    """The requirements of its extras. The others are the lock's own."""

    @classmethod
    def of(cls, metadata: Message) -> OwnWheel:
        return cls(
            canonicalize_name(metadata["Name"]),
            Version(metadata["Version"]).public,
            tuple(metadata.get_all("Provides-Extra", [])),
            tuple(text for text in metadata.get_all("Requires-Dist", []) if "extra ==" in text),
        )

    def stand_in(self, folder: Path) -> str:
        """Write a wheel that has only this metadata, and return the constraint that selects it."""
        stem = f"{self.name.replace('-', '_')}-{Version(self.version)}"
        lines = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        lines += [f"Provides-Extra: {extra}" for extra in self.extras]
        lines += [f"Requires-Dist: {text}" for text in self.optional]
        with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        return f"{self.name} @ {path.as_uri()}"
