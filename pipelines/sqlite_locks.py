"""Keep an interrupted query from locking an SQLite database against every write, even those that record the stop.

Stopped before its rows are read, a cursor lives on in the traceback, with its read lock. Stopped just before a commit,
SQLAlchemy takes the transaction for ended. So both are ended here, as the connection returns to its pool.
"""

import sqlite3
import sys
from typing import Any
from weakref import WeakSet

_CURSORS = "slimgate.cursors"


def release_locks_on_interrupt() -> None:
    from sqlalchemy import Engine, Pool, event

    if not event.contains(Pool, "reset", _release):
        event.listen(Engine, "before_cursor_execute", _remember)
        event.listen(Pool, "reset", _release)
        event.listen(Pool, "invalidate", _release)


def _remember(connection: Any, cursor: object, *_: object) -> None:
    if isinstance(cursor, sqlite3.Cursor):
        connection.info.setdefault(_CURSORS, WeakSet()).add(cursor)


def _release(connection: object, record: Any, _cause: object) -> None:
    if record and isinstance(connection, sqlite3.Connection) and isinstance(sys.exception(), KeyboardInterrupt):
        for cursor in record.info.pop(_CURSORS, ()):
            cursor.close()
        connection.rollback()
