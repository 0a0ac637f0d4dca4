"""A bridge in a network namespace of our own, and a cable to each host. Imports nothing heavy."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from benchmarks import network
from benchmarks.settings import BenchmarkError

SWITCH_ADDRESS = "10.0.0.254"


def address_of(host: int) -> str:
    return f"10.0.0.{host + 1}"


def enter_namespace() -> None:
    with _own_wording():
        network._enter_new_namespace()  # Raises unless it worked, so the real network is never touched.
    _ip("link set lo up")


def build_switch() -> None:
    enter_namespace()
    # With no address of its own, a bridge takes a port's, and would change it when that port is cut.
    _ip("link add name switch address 02:00:00:00:00:fe type bridge")
    _ip(f"address add {SWITCH_ADDRESS}/24 dev switch", "link set switch up")


def plug_in(host: int, pid: int) -> None:
    with suppress(BenchmarkError):  # the kernel may not yet have removed that of the run before
        _ip(f"link delete port{host}")
    _ip(f"link add name port{host} type veth peer name cable netns {pid}", f"link set port{host} up")
    _ip("neighbour flush dev switch")
    connect(host)


def set_up_host(host: int) -> None:
    _ip(f"address add {address_of(host)}/24 dev cable", "link set cable up")


def connect(host: int) -> None:
    _ip(f"link set port{host} master switch")


def cut_off(host: int) -> None:
    """Its link stays up and its packets vanish, so that nobody is told."""
    _ip(f"link set port{host} nomaster")


def _ip(*commands: str) -> None:
    with _own_wording():
        for command in commands:
            network._configure("ip", command)


@contextmanager
def _own_wording() -> Iterator[None]:
    try:
        yield
    except BenchmarkError as error:
        raise BenchmarkError(str(error).replace("--slow-link", "the soak benchmark")) from error
