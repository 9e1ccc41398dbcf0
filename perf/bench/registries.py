"""Fetches the peers from Maven Central and the Go module proxy, once, into a cache directory."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from .machine import require
from .process import run, say

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "geminga-peers"


@dataclass(frozen=True)
class Registries:
    cache: Path
    cpus: tuple[int, ...]

    def directory(self, name: str, request: object) -> Path:
        directory = self.cache / f"{name}-{hashlib.sha256(repr(request).encode()).hexdigest()[:12]}"
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def jars(
        self, name: str, artifacts: Sequence[str], boms: Sequence[str] = (), without: str = ""
    ) -> str:
        """The class path of GROUP:ARTIFACT:VERSION coordinates, less the group `without`."""
        directory = self.directory(name, (artifacts, boms, without))
        listing = directory / "classpath"
        # The jars stay in Maven's own repository, which may have been emptied since.
        if not listing.exists() or not all(map(os.path.exists, listing.read_text().split(":"))):
            say(f"Fetching {artifacts[0]}")
            require("mvn")
            ElementTree(pom(artifacts, boms, without)).write(directory / "pom.xml")
            goal = ["dependency:build-classpath", "-Dmdep.includeScope=runtime"]
            command = ["mvn", "--batch-mode", "--quiet", *goal, "-Dmdep.outputFile=resolved"]
            run(self.cpus, command, cwd=directory)
            (directory / "resolved").rename(listing)
        return listing.read_text()

    def go_programs(self, name: str, packages: Sequence[str]) -> Path:
        """The directory of these PACKAGE@VERSION programs, built together to share the work."""
        directory = self.directory(name, packages)
        if not (directory / "bin").exists():
            say(f"Building {' and '.join(packages)}")
            require("go")
            # `go install` refuses a module with replace directives.
            (directory / "go.mod").write_text("module geminga/peers\n")
            run(self.cpus, ["go", "get", *packages], cwd=directory)
            paths = [package.partition("@")[0] for package in packages]
            run(self.cpus, ["go", "build", "-ldflags=-s -w", "-o", "built/", *paths], cwd=directory)
            (directory / "built").rename(directory / "bin")
        return directory / "bin"


def pom(artifacts: Sequence[str], boms: Sequence[str], without: str) -> Element:
    def fill(element: Element, children: Mapping[str, str]) -> Element:
        for tag, text in children.items():
            SubElement(element, tag).text = text
        return element

    def locate(element: Element, coordinates: str) -> Element:
        tags = ("groupId", "artifactId", "version")
        return fill(element, dict(zip(tags, coordinates.split(":"), strict=False)))

    project = locate(fill(Element("project"), {"modelVersion": "4.0.0"}), "geminga:peers:0")
    managed = SubElement(SubElement(project, "dependencyManagement"), "dependencies")
    for bom in boms:
        fill(locate(SubElement(managed, "dependency"), bom), {"type": "pom", "scope": "import"})
    dependencies = SubElement(project, "dependencies")
    for artifact in artifacts:
        dependency = locate(SubElement(dependencies, "dependency"), artifact)
        if without:
            locate(SubElement(SubElement(dependency, "exclusions"), "exclusion"), f"{without}:*")
    return project
