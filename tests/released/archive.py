"""A user's project as a release left it: data, teachers, recipes and the workspace."""

import hashlib
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = ["c0ee856", "afbd41d"]  # Each has a folder here.
PLACEHOLDER = "/released-project"


def bundle_folder(release, name):
    return HERE / release / "bundles" / name


def pack(project, release):
    """Databases go in as SQL, in which a path can be replaced, and which keeps no deleted rows."""
    for database in list(project.rglob("*.db")):
        with closing(sqlite3.connect(database)) as connection:
            database.with_suffix(".sql").write_bytes("\n".join(connection.iterdump()).encode())
        database.unlink()
    _move_paths(project, str(project), PLACEHOLDER)
    with tarfile.open(HERE / release / "project.tar.xz", "w:xz", preset=9) as archive:
        archive.add(project, ".", filter=lambda x: x.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False))


def unpack(project, release):
    with tarfile.open(HERE / release / "project.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has no filters.
        archive.extractall(project)
    _move_paths(project, PLACEHOLDER, str(project))
    for script in list(project.rglob("*.sql")):
        with closing(sqlite3.connect(script.with_suffix(".db"))) as connection:
            connection.executescript(script.read_bytes().decode())
        script.unlink()
    return project


def _move_paths(project, old, new):
    for path in [path for path in project.rglob("*") if path.is_file()]:
        before = path.read_bytes()
        if (after := before.replace(old.encode(), new.encode())) != before:
            path.write_bytes(after)
            if (listing := path.with_name("sha256.json")).exists():
                hashes = json.loads(listing.read_text()) | {path.name: hashlib.sha256(after).hexdigest()}
                listing.write_text(json.dumps(hashes))
