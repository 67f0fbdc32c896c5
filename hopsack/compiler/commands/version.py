"""Hopsack's version, which is written only in pyproject.toml."""

from __future__ import annotations

import tomllib
from importlib import metadata
from pathlib import Path


def version() -> str:
    try:
        return metadata.version("hopsack")
    except metadata.PackageNotFoundError:  # a checkout that is not installed
        project = Path(__file__).parents[3] / "pyproject.toml"
        if not project.is_file():
            return "of unknown version"
        return str(tomllib.loads(project.read_text(encoding="utf-8"))["project"]["version"])
