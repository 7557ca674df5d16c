"""What a wheel says of its own parts: a CycloneDX SBOM (PEP 770), and their licences (PEP 639)."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_forge.store.digest import value_sha256
from vllm_forge.wheels.wheel import Wheel

FILE = "sboms/vllm-forge.cdx.json"
LICENCE_FILES = ("LICENSE*", "LICENCE*", "LICENSES/*", "COPYING*", "NOTICE*", "THIRD-PARTY-*")
"""Where a source tree keeps them."""


@dataclass(frozen=True)
class Part:
    name: str
    version: str | None
    licence: str | None = None
    """An SPDX expression."""
    purl: str | None = None
    sha256: str | None = None
    """Of the package or archive that it came from."""
    texts: Mapping[str, bytes] = field(default_factory=dict)


def texts(folder: Path, patterns: Iterable[str] = LICENCE_FILES) -> dict[str, bytes]:
    found = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {re.sub(r"[^\w.-]", "_", path.name): path.read_bytes() for path in found}


def _document(wheel: Wheel, parts: Sequence[Part], made_from: Sequence[tuple[str, str]]) -> str:
    """Without the time or a random number, which would change the wheel's bytes."""
    # Slow to import, and a build with nothing to do writes none.
    from cyclonedx.model import HashAlgorithm, HashType, Property
    from cyclonedx.model.bom import Bom
    from cyclonedx.model.component import Component, ComponentType
    from cyclonedx.model.license import LicenseExpression
    from cyclonedx.output.json import JsonV1Dot6
    from packageurl import PackageURL

    def component(part: Part) -> Component:
        hashes = [HashType(alg=HashAlgorithm.SHA_256, content=part.sha256)] if part.sha256 else []
        return Component(
            name=part.name,
            version=part.version,
            bom_ref=part.name,
            purl=PackageURL.from_string(part.purl) if part.purl else None,
            licenses=[LicenseExpression(part.licence)] if part.licence else [],
            hashes=hashes,
        )

    purl = PackageURL("pypi", name=wheel.name, version=str(wheel.version)).to_string()
    top = component(
        Part(wheel.name, str(wheel.version), wheel.metadata["License-Expression"], purl)
    )
    top.properties.update(Property(name=f"vllm-forge:{k}", value=v) for k, v in made_from)
    inside = [component(part) for part in parts]
    identity = value_sha256([wheel.path.name, made_from, [(p.name, p.sha256) for p in parts]])
    bom = Bom(components=inside, serial_number=uuid.uuid5(uuid.NAMESPACE_URL, identity))
    bom.metadata.component = top
    bom.metadata.tools.components.add(
        Component(name="vllm-forge", type=ComponentType.APPLICATION, bom_ref="tool")
    )
    bom.register_dependency(top, inside)
    document = json.loads(JsonV1Dot6(bom).output_as_string())
    del document["metadata"]["timestamp"]
    return json.dumps(document, indent=2, sort_keys=True) + "\n"


def _metadata(text: str, parts: Sequence[Part], files: Iterable[str]) -> str:
    """Older metadata has no fields for these, and keeps just the files."""
    found = re.search(r"(?m)^License-Expression: (.+)\n", text.partition("\n\n")[0] + "\n")
    if not found:
        return text
    own = f"({found[1]})" if " OR " in found[1] else found[1]
    theirs = (term for part in parts if part.licence for term in part.licence.split(" AND "))
    every = " AND ".join(dict.fromkeys([own, *theirs]))
    lines = f"License-Expression: {every}\n" + "".join(f"License-File: {name}\n" for name in files)
    return text.replace(found[0], lines, 1)


def files(
    wheel: Wheel, parts: Sequence[Part], made_from: Sequence[tuple[str, str]]
) -> dict[str, str | bytes]:
    """The files to put in `wheel`, by name. `made_from` names its source, patches and compiler."""
    info = next(name for name in wheel.files if name.endswith(".dist-info/WHEEL"))[: -len("/WHEEL")]
    licences = {f"bundled/{p.name}/{name}": text for p in parts for name, text in p.texts.items()}
    return {f"{info}/licenses/{name}": text for name, text in licences.items()} | {
        f"{info}/{FILE}": _document(wheel, parts, made_from),
        f"{info}/METADATA": _metadata(wheel.text(f"{info}/METADATA"), parts, licences),
    }
