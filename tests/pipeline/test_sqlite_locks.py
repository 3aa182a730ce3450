"""A stop in the middle of a query leaves the workspace's database open to writes."""

import os
import sqlite3
from contextlib import closing
from unittest.mock import patch

import pytest
from mlflow import MlflowClient
from sqlalchemy import Engine, event
from sqlalchemy.engine import RootTransaction

from slimgate.pipelines.workspace import Workspace


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with patch.dict(os.environ):
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        workspace = Workspace.at(tmp_path_factory.mktemp("locks"))
        workspace.activate()
        workspace.open_experiment("slimgate")
        MlflowClient().create_registered_model("model", {"state": "before"})
        yield workspace


def stored_tags(workspace):
    """Read under the lock that a commit needs, without waiting for it."""
    with closing(sqlite3.connect(workspace.mlflow_database, timeout=0)) as other:
        other.execute("BEGIN EXCLUSIVE")
        return other.execute("SELECT key, value FROM registered_model_tags").fetchall()


@pytest.mark.parametrize("moment", ["after_cursor_execute", "after_execute"])
def test_a_stop_before_the_rows_are_read_leaves_no_lock(workspace, moment):
    def stop(_connection, *arguments):
        if any(str(argument).startswith("SELECT") for argument in arguments):
            raise KeyboardInterrupt

    client = MlflowClient()
    event.listen(Engine, moment, stop)
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            client.get_registered_model("model")
    finally:
        event.remove(Engine, moment, stop)
    assert raised.tb, "The traceback is what keeps the cursor alive."
    assert stored_tags(workspace) == [("state", "before")]


def test_a_stop_before_a_commit_leaves_no_lock_and_no_change(workspace, monkeypatch):
    commit = RootTransaction._connection_commit_impl

    def stop_if_written(transaction):
        if transaction.connection.connection.in_transaction:
            raise KeyboardInterrupt
        commit(transaction)

    monkeypatch.setattr(RootTransaction, "_connection_commit_impl", stop_if_written)
    with pytest.raises(KeyboardInterrupt):
        MlflowClient().set_registered_model_tag("model", "state", "after")
    assert stored_tags(workspace) == [("state", "before")]
