"""Create, list or delete the runs that a cluster starts by the clock."""

import argparse
import json
import re

from slimgate.core.base.errors import InputError
from slimgate.pipelines.cli.options import (
    add_json_option,
    add_profile_option,
    add_recipe_options,
    on_cluster,
    read_recipe,
)
from slimgate.pipelines.cli.terminal import print_table

# Kubernetes limits the name of a CronJob, and ZenML adds to it.
_NAME = re.compile(r"[a-z]([-a-z0-9]{0,28}[a-z0-9])?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    create, listing, delete = (
        actions.add_parser(action.__name__.strip("_"), help=action.__doc__, allow_abbrev=False)
        for action in (_create, _list, _delete)
    )
    create.add_argument("name", metavar="NAME")
    create.add_argument("--cron", required=True, help="five fields, in UTC: '0 2 * * *'")
    add_recipe_options(create)
    add_json_option(listing)
    delete.add_argument("name", metavar="NAME")
    for command, action in {create: _create, listing: _list, delete: _delete}.items():
        add_profile_option(command)
        command.set_defaults(action=action)


def execute(arguments: argparse.Namespace) -> None:
    arguments.action(arguments)


def _create(arguments: argparse.Namespace) -> None:
    """run a recipe again and again, never two at once"""
    if not _NAME.fullmatch(arguments.name):
        raise InputError(f"{arguments.name!r} cannot name a schedule. Use up to 30 small letters, digits and hyphens.")
    if len(fields := arguments.cron.split()) != 5:
        raise InputError(
            f"--cron takes minute, hour, day, month and weekday, as in '0 2 * * *', not {arguments.cron!r}."
        )
    recipe = read_recipe(arguments)
    with on_cluster(arguments, recipe) as deployment:
        from slimgate.pipelines.cluster.schedules import create_schedule

        create_schedule(deployment, recipe, arguments.name, " ".join(fields))
    print(f"Created {arguments.name}, which runs at '{' '.join(fields)}' in UTC.")


def _list(arguments: argparse.Namespace) -> None:
    """show the schedules, and how their last runs ended"""
    with on_cluster(arguments):
        from slimgate.pipelines.cluster.schedules import list_schedules

        schedules = list_schedules()
    if arguments.json:
        print(json.dumps(schedules, indent=2))
    elif schedules:
        print_table(("name", "cron (UTC)", "runs", "last run", "status"), (x.values() for x in schedules), right=(2,))
    else:
        print("There are no schedules.")


def _delete(arguments: argparse.Namespace) -> None:
    """remove a schedule and its pods; its runs and models stay"""
    with on_cluster(arguments):
        from slimgate.pipelines.cluster.schedules import delete_schedule

        delete_schedule(arguments.name)
    print(f"Deleted {arguments.name}.")
