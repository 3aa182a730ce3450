import os

import boto3
import pytest

from slimgate.core import InputError
from slimgate.core.base.mirror import fresh_path
from slimgate.core.config.recipe import DataConfig
from tests.support import index_data


@pytest.fixture
def bucket(servers, monkeypatch, tmp_path):
    variables = {"AWS_ENDPOINT_URL": servers.s3, "AWS_DEFAULT_REGION": "us-east-1", "XDG_CACHE_HOME": str(tmp_path)}
    monkeypatch.setattr(os, "environ", {"AWS_EC2_METADATA_DISABLED": "true"} | servers.keys | variables)
    return boto3.Session().resource("s3").Bucket("mirrored")


def test_a_mirror_follows_changes_and_fetches_nothing_else(bucket, messages):
    def files():
        root = fresh_path("s3://mirrored/set/")
        return {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*") if path.is_file()}

    for key in ("set/a/same [1]*é.txt", "set/a/edited", "set/b/gone", "set-other/never"):
        bucket.put_object(Key=key, Body=b"old")
    assert files() == {"a/same [1]*é.txt": "old", "a/edited": "old", "b/gone": "old"}
    bucket.put_object(Key="set/a/edited", Body=b"new")
    bucket.Object("set/b/gone").delete()
    assert files() == {"a/same [1]*é.txt": "old", "a/edited": "new"}
    assert [path.name for path in fresh_path("s3://mirrored/set").iterdir()] == ["a"]
    assert [line.split(" from")[0] for line in messages.messages] == ["Fetching 3 files", "Fetching 1 files"]


def test_one_table_has_the_digest_that_it_has_on_disk(bucket, tmp_path):
    (tmp_path / "texts.csv").write_text("text,label\n" + "".join(f"word {n},{n % 2}\n" for n in range(20)))
    bucket.upload_file(str(tmp_path / "texts.csv"), "tables/texts.csv")
    remote, local = (
        [split.digest for split in index_data(DataConfig(path=path), "text-classification")]
        for path in ("s3://mirrored/tables/texts.csv", str(tmp_path / "texts.csv"))
    )
    assert remote == local


def test_a_missing_bucket_is_bad_input(bucket):
    with pytest.raises(InputError, match="Cannot read s3://absent/set"):
        fresh_path("s3://absent/set")
