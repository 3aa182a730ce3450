"""A user's project as the release left it: data, teachers, recipes and the workspace."""

import hashlib
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).parent
ARCHIVE, BUNDLES = HERE / "project.tar.xz", HERE / "bundles"
PLACEHOLDER = "/released-project"


def pack(project):
    """Databases go in as SQL, in which a path can be replaced, and which keeps no deleted rows."""
    for database in list(project.rglob("*.db")):
        with closing(sqlite3.connect(database)) as connection:
            database.with_suffix(".sql").write_bytes("\n".join(connection.iterdump()).encode())
        database.unlink()
    _move_paths(project, str(project), PLACEHOLDER)
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        archive.add(project, ".", filter=lambda x: x.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False))


def unpack(project):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(project, filter="data")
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
