"""Compare the strategies' memory, traffic and efficiency for a model, and recommend one."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from lightning_dp.cli.plan.arguments import add_arguments
from lightning_dp.cli.plan.planner import make_plan
from lightning_dp.cli.plan.quantities import PlanError
from lightning_dp.cli.plan.report import render

__all__ = ["add_arguments", "run"]


def run(arguments: Namespace) -> None:
    try:
        with redirect_stdout(sys.stderr):  # what the user's code prints must not land in JSON or YAML
            plan = make_plan(arguments)
    except PlanError as error:
        sys.exit(f"lightning-dp plan: {error}")
    if arguments.json:
        print(json.dumps(plan, indent=2))
    elif not arguments.yaml:
        print(render(plan))
    elif plan["yaml"] is None:
        sys.exit(f"lightning-dp plan: {plan['reason']} Without --yaml it says what would fit.")
    else:
        print(plan["yaml"], end="")
        for note in (plan["reason"], *plan["notes"]) if not arguments.strategy else plan["notes"]:
            print(note, file=sys.stderr)
