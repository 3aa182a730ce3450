"""Register a profile's stack in ZenML, and give its namespace the key with which pods log in."""

import argparse

from slimgate.pipelines.cli.options import add_profile_option, on_cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_profile_option(parser)


def execute(arguments: argparse.Namespace) -> None:
    with on_cluster(arguments) as deployment:
        from slimgate.pipelines.cluster.deployment import ZENML_SECRET
        from slimgate.pipelines.cluster.stack import activate_stack, provide_key

        print(f"Stack: {activate_stack(deployment)[0]}")
        print(f"Key:   {'new' if provide_key(deployment) else 'kept'}, in the Secret {ZENML_SECRET}")
    print(f"Check the cluster with `slimgate doctor --on {arguments.on}`.")
