"""A plan as one HTML page, with no scripts and nothing to fetch.

`page` puts the sections together. Each picture has a module, and all build their elements with
`markup`, which is what keeps users' names text.
"""

from __future__ import annotations

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from hopsack.compiler.cache.archive import as_path
from hopsack.compiler.report.markup import el, to_html
from hopsack.compiler.report.page import page
from hopsack.compiler.report.subject import Subject
from hopsack.ir.errors import Error

__all__ = ["Subject", "framed", "write"]


def write(path: object, subject: Subject) -> None:
    """Replaces the file at `path` in one step, or leaves it as it was."""
    given = as_path(path)
    try:
        target = Path(os.path.realpath(given))  # a link stays a link
        if target.exists() and not target.is_file():
            raise _cannot_write(given, f"It is {'a folder' if target.is_dir() else 'not a plain file'}")
        if target.exists() and not os.access(target, os.W_OK):
            raise _cannot_write(given, "It is read-only")
        partial = target.with_name(f".hopsack-{secrets.token_hex(8)}.partial")
        partial.touch(exist_ok=False)
    except (OSError, ValueError) as error:
        raise _cannot_write(given, getattr(error, "strerror", error)) from error
    try:
        text = page(subject)
        try:
            partial.write_text(text, encoding="utf-8")
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            os.replace(partial, target)
        except OSError as error:
            raise _cannot_write(given, error.strerror) from error
    finally:
        partial.unlink(missing_ok=True)


def framed(subject: Subject) -> str:
    """The page in a frame, so that its styles and a notebook's keep apart."""
    frame = el(
        "iframe",
        srcdoc=page(subject, is_framed=True),
        sandbox="",
        title=f"The plan of {subject.name}",
        style="width:100%;height:100%;border:0",
    )
    return to_html(el("div", frame, style="height:720px;resize:vertical;overflow:hidden;padding-bottom:12px"))


def _cannot_write(path: Path, why: object) -> Error:
    return Error(
        f"Cannot write the report to {str(path)!r}: {why}. Expected the name of a file, in a folder that "
        "exists and can be written to."
    )
