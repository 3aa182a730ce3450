"""A recipe holds no secret, the user's code gets the real one, and no message repeats it."""

import json
import os
import traceback
from urllib.parse import quote

import pytest
import torch

from slimgate.core import InputError, Withheld, compress
from slimgate.core.base.errors import Fault
from slimgate.core.base.progress import log
from slimgate.core.base.secrets import redact, redacting_errors, reveal, without_credentials
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.config.settings import make_recipe
from slimgate.core.models.source import locate_teacher

SECRET = "Zq7hunter2Xy81kq"
USUAL = {"model.id": "nets:Net", "data.path": "sets:load", "target.speedup": 2}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("slimgate.core.base.secrets._revealed", set())


@pytest.mark.parametrize("section", ["data", "model"])
@pytest.mark.parametrize(
    "args",
    [
        *({name: SECRET} for name in ("api_key", "apiKey", "password", "db_pass", "hf_token", "aws_secret_access_key")),
        {"openai_key": SECRET},
        *({name: 81726354} for name in ("password", "api_key", "token")),
        *({name: SECRET} for name in ("api_key_v2", "password1", "slack_token")),
        {"access_tokens": [SECRET]},
        {"dsn": f"host=db password='{SECRET}'"},
        {"dsn": f"host=db password = {SECRET}"},
        {"dsn": f"reader:{SECRET}@tcp(db:3306)/x"},
        {"url": f"postgresql://me:it's{SECRET}@host/db"},
        {"headers": [f"X-API-Key: {SECRET}", f"Authorization: Basic {SECRET}"]},
        {"options": json.dumps({"password": SECRET})},
        {"headers": {"X-API-Key": SECRET, "Authorization": f"Basic {SECRET}"}},
        {"auth": ["me", SECRET]},
        {"credentials": {"anything": SECRET}},
        {"sources": [{"url": f"https://me:{SECRET}@host/set.csv"}]},
        {"url": f"postgresql://me:a/b@{SECRET}@host:5432/db"},
        {"url": f"redis://:{SECRET}@host"},
        {"url": f"https://{SECRET}@host/repository.git"},
        {"url": f"https://host/set.csv?page=1&access_token={SECRET}&x=2"},
        {"url": f"https://host/set.csv?X-Amz-Signature={SECRET}"},
        {"dsn": f"host=db user=me password={SECRET} dbname=x"},
        {"dsn": f"Server=db;AccountKey={SECRET};Database=x"},
        {"login": f"hf_{SECRET}{SECRET}"},
    ],
    ids=json.dumps,
)
def test_a_secret_that_is_written_out_leaves_the_recipe_and_reaches_the_code(section, args):
    recipe = make_recipe({}, USUAL | {f"{section}.args": args})
    assert SECRET not in recipe.model_dump_json()
    assert "81726354" not in recipe.model_dump_json()
    assert reveal(getattr(recipe, section).args) == args
    assert make_recipe(recipe.model_dump(), {}) == recipe == make_recipe({}, USUAL | {f"{section}.args": args})


def test_settings_that_only_look_like_secrets_stay():
    args = {
        **{"pad_token": "[PAD]", "max_tokens": "all", "n_token": 5, "use_auth_token": True, "label_key": "class"},
        **{"pool_token": "cls", "unknown_token": "<unk>", "n_pass": 2, "two_pass": "yes", "pin": 3},
        **{"sort_key": "created_at_2024_utc", "eos_token": 128001, "prompt": "next token: "},
        **{"password_file": "/run/secrets/db", "key": "sets/train-000001.parquet", "bypass": "yes", "author": "me"},
        **{"url": "http://host:5000/models/x@champion?page=1", "root": "abfss://container@account/sk-learn"},
    }
    assert make_recipe({}, USUAL | {"data.args": args}).data.args == args


def test_a_doubled_dollar_keeps_a_text_that_looks_like_a_reference():
    args = {"template": "Review: $${text}", "password": "a$${b}c"}
    recipe = make_recipe({}, USUAL | {"data.args": args})
    assert "${text}" not in recipe.model_dump_json()  # ZenML would replace that.
    assert reveal(make_recipe(recipe.model_dump(), {}).data.args) == {
        "template": "Review: ${text}",
        "password": "a${b}c",
    }


def test_two_recipes_keep_their_own_secrets():
    recipes = [make_recipe({}, USUAL | {"data.args.token": token}) for token in ("first", "second")]
    assert [reveal(recipe.data.args)["token"] for recipe in recipes] == ["first", "second"]


def test_a_recipe_refers_to_the_environment():
    os.environ.update(PLACE="/sets", TIMES="3", POOL="max")
    settings = {"data.path": "${PLACE}/pets", "target.speedup": "${TIMES}", "model.args.global_pool": "${POOL}"}
    recipe = make_recipe({}, settings | {"model.id": "resnet18"})
    assert (recipe.data.path, recipe.target.speedup, recipe.model.args) == ("/sets/pets", 3, {"global_pool": "max"})

    # On a cluster only the pods have these variables.
    args = make_recipe({}, USUAL | {"data.args": {"url": "s://${WHO}:${WORD}@host", "size": "${json:TIMES}"}}).data.args
    assert args == {"url": "s://${env:WHO}:${env:WORD}@host", "size": "${json:TIMES}"}
    with pytest.raises(InputError, match="environment variable WHO, which is not set"):
        reveal(args)
    os.environ.update(WHO="me", WORD=SECRET)
    assert reveal(args) == {"url": f"s://me:{SECRET}@host", "size": 3}
    assert redact(f"{SECRET} is refused") == "${env:WORD} is refused"


def test_a_password_beside_a_reference_or_in_a_path_is_concealed_too():
    settings = {"data.path": f"s3://me:{SECRET}@bucket", "data.args.url": f"https://${{WHO}}:{SECRET}@host"}
    assert SECRET not in make_recipe({}, USUAL | settings).model_dump_json()


def test_messages_lose_known_secrets_in_any_spelling(messages):
    odd = "p@ss/\\w'ord\n1"
    os.environ.update(MLFLOW_TRACKING_URI=f"http://me:{quote(odd, safe='')}@host", DB_PASSWORD="abc1", USE_TOKEN="true")
    make_recipe({}, USUAL | {"data.args.api_key": f'"{SECRET}\\'})
    assert redact(f"It refuses {odd} and abc1, but not xabc12. That is true.") == (
        "It refuses *** and ***, but not xabc12. That is true."
    )
    assert (
        redact("Cannot reach https://other:unknown@host/x?token=new")
        == "Cannot reach https://other:***@host/x?token=***"
    )
    log.warning("The call %s fails", json.dumps([f'"{SECRET}\\']))
    assert messages.messages == ['The call ["***"] fails']


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("http://me:a/b@c@host:5000/x", "http://host:5000/x"),
        ("https://token@host", "https://host"),
        ("postgresql://host/db?password=abc", "postgresql://host/db?password=***"),
        ("sqlite:////home/me@work/mlflow.db", "sqlite:////home/me@work/mlflow.db"),
    ],
)
def test_an_address_is_shown_without_its_login(address, shown):
    assert without_credentials(address) == shown


@pytest.mark.parametrize(("kind", "becomes"), [(InputError, InputError), (Withheld, Withheld), (OSError, Fault)])
def test_an_error_loses_the_secrets_of_its_causes_too(kind, becomes):
    os.environ["SOME_TOKEN"] = SECRET
    with pytest.raises(becomes, match="It fails") as caught, redacting_errors():
        raise kind("It fails.") from KeyError(SECRET)
    told = "".join(traceback.format_exception(caught.value))
    assert (SECRET in told, "KeyError: '***'" in told) == (False, True)

    innocent = kind("It fails.")
    with pytest.raises(kind) as caught, redacting_errors():
        raise innocent
    assert caught.value is innocent


def guarded_data(api_key):
    raise PermissionError(f"The key {api_key}, of {len(api_key)} characters, is refused")


def test_compress_gives_the_key_to_the_dataset_and_not_to_its_caller():
    with pytest.raises(InputError, match=r"The key \*\*\*, of 16 characters, is refused") as caught:
        compress(torch.nn.Linear(3, 3), f"{__name__}:guarded_data", speedup=2, settings={"data.args.api_key": SECRET})
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def wide_net(width):
    return torch.nn.Linear(3, int(width))


def test_a_teacher_that_a_variable_changes_is_not_taken_from_the_cache():
    config = ModelConfig(id=f"{__name__}:wide_net", task="module", pretrained=False, args={"width": "${env:WIDTH}"})
    digests = []
    for width in ("4", "8", "4"):
        os.environ["WIDTH"] = width
        digests.append(locate_teacher(config).digest)
    assert digests[0] == digests[2] != digests[1]
