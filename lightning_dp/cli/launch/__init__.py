"""Run a training script as replicas that outlive each other, and restart those that die."""

import importlib.util
import ipaddress
import math
import os
import signal
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from lightning_dp import _values
from lightning_dp.cli.launch.job import (
    DEFAULT_RESTARTS,
    RESTARTS_AFTER_ERRORS,
    LaunchError,
    LaunchJob,
    is_loopback,
    listen,
    python_spawner,
    resolve,
    say,
)
from lightning_dp.cli.launch.supervisor import Endpoint, TcpEndpoint, parse_endpoint, supervise


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [its arguments ...]"
    _use_one_line_errors(parser)
    add = parser.add_argument
    add("--replicas", type=_at_least(1), default=1, metavar="N", help="replicas on this host (default: 1)")
    add("--replica-size", type=_at_least(1), default=1, metavar="N", help="ranks in a replica (default: 1)")
    add(
        "--max-restarts",
        type=_at_least(0, 2**63 - 1),
        metavar="N",
        help=f"restarts allowed for each replica "
        f"(default: {DEFAULT_RESTARTS}, but {RESTARTS_AFTER_ERRORS} after errors)",
    )
    add(
        "--grace-period",
        type=_seconds,
        default=LaunchJob.grace_period,
        metavar="SECONDS",
        help="the wait before killing a replica that is suspended, or does not stop (default: %(default)g)",
    )
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    add("command", nargs=REMAINDER, metavar="SCRIPT", help="a Python file; all that follows is passed to it")
    add = parser.add_argument_group("several hosts").add_argument
    add("--num-nodes", type=_at_least(1), default=1, metavar="N", help="the most hosts that may take part")
    add("--node-rank", type=_at_least(0), default=0, metavar="N", help="this host's number, from 0")
    add("--address", default=LaunchJob.address, help="the IP of this host's ranks (default: %(default)s)")
    add(
        "--store",
        help="the rendezvous store: HOST:PORT, which node 0 hosts, or file:///PATH "
        "(default: a free port at --address)",
    )
    add("--external-store", action="store_true", help="use a running store; node 0 does not host one")
    add("--store-only", action="store_true", help="host the store until the run is over, and run no script")


def run(arguments: Namespace) -> None:
    try:
        job = _job(arguments)
        endpoint = _store_endpoint(arguments, job)
        is_host = isinstance(endpoint, TcpEndpoint) and job.node_rank == 0 and not arguments.external_store
        status = supervise(job, python_spawner(_command(arguments)), endpoint, is_host)
    except (LaunchError, OSError) as error:
        sys.exit(f"lightning-dp launch: {error}")
    except KeyboardInterrupt:  # while waiting for the store
        status = 128 + signal.SIGINT
    if status:
        sys.exit(status)


def _job(arguments: Namespace) -> LaunchJob:
    if arguments.store_only:
        return LaunchJob(replicas=0, grace_period=arguments.grace_period)
    if arguments.node_rank >= arguments.num_nodes:
        raise LaunchError(f"--node-rank must be less than --num-nodes, which is {arguments.num_nodes}.")
    address = resolve(arguments.address)
    if ipaddress.ip_address(address).is_unspecified:
        raise LaunchError(f"--address must be one at which other hosts reach this one, not {address}.")
    try:
        listen(address, 0).close()
    except OSError as error:
        raise LaunchError(f"--address {arguments.address} is not an address of this host.") from error
    names = ("replicas", "replica_size", "num_nodes", "node_rank", "max_restarts", "grace_period")
    return LaunchJob(address=address, **{name: getattr(arguments, name) for name in names})


def _store_endpoint(arguments: Namespace, job: LaunchJob) -> Endpoint:
    endpoint = None if arguments.store is None else parse_endpoint(arguments.store)
    if arguments.store_only and (arguments.external_store or not isinstance(endpoint, TcpEndpoint)):
        raise LaunchError("--store-only needs --store HOST:PORT, and no --external-store.")
    if endpoint is None and (job.num_nodes > 1 or arguments.external_store):
        raise LaunchError("name the store that all hosts share, with --store HOST:PORT or file:///PATH.")
    if job.num_nodes > 1 and isinstance(endpoint, TcpEndpoint):
        if is_loopback(job.address) and not is_loopback(endpoint.address):
            raise LaunchError(f"other hosts cannot reach {job.address}. Give this host's IP as --address.")
        if is_loopback(endpoint.address) and not is_loopback(job.address):
            raise LaunchError(f"other hosts cannot reach {endpoint}. Give the IP of its host in --store.")
    return endpoint or TcpEndpoint(job.address, 0)


def _command(arguments: Namespace) -> list[str]:
    """The arguments for Python. One `--`, before or right after the script, is removed."""
    words = list(arguments.command)
    if "--" in words[:2]:
        words.remove("--")
    if arguments.store_only:
        if words:
            raise LaunchError("--store-only runs no script.")
        return []
    if not words:
        raise LaunchError("name the script to run, as in `lightning-dp launch --replicas 4 train.py`.")
    if arguments.module:
        sys.path.insert(0, os.getcwd())  # as `python -m` does
        package = words[0].partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise LaunchError(f"there is no module named '{words[0]}'.")
        return ["-m", *words]
    if not os.path.isfile(words[0]):
        raise LaunchError(f"there is no file '{words[0]}'. Name a Python script, or a module after -m.")
    return ["--", *words]


def _use_one_line_errors(parser: Any) -> None:
    """Make the parser report any error, including an unknown option, in one line."""
    parse = parser.parse_known_args

    def fail(message: str) -> NoReturn:
        say(f"{message} (see --help)")
        sys.exit(2)

    def parse_all(*args: Any) -> Any:
        parsed, unknown = parse(*args)
        return fail(f"unknown option {unknown[0]}") if unknown else (parsed, unknown)

    parser.error, parser.parse_known_args = fail, parse_all


def _at_least(least: int, most: int = 2**20) -> Callable[[str], int]:
    def count(text: str) -> int:
        try:
            return _values.count("", int(text) if text.isdecimal() else text, least, most)
        except ValueError:
            raise ArgumentTypeError(
                f"expected a whole number of at least {least} and at most {most:,}, not '{text}'"
            ) from None

    return count


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"expected a positive number of seconds, not '{text}'")
