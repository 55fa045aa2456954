"""Shares samples among the workers of a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from mcu_core.base.errors import MissingToolError, SimulationError

_TIMEOUT_SECONDS = 10


@contextmanager
def cluster_executor(address: str | None) -> Iterator[Executor | None]:
    """The executor of the Dask scheduler at `address`, or None without an address."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise MissingToolError(
            "A scheduler needs Dask. Install it: pip install 'dask[distributed]'"
        ) from None
    try:
        client = distributed.Client(address, timeout=_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SimulationError(
            f"Cannot reach the Dask scheduler '{address}': {error}. Give the address that "
            "`dask scheduler` prints, as in tcp://HOST:8786."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, _TIMEOUT_SECONDS)
        except TimeoutError:
            raise SimulationError(
                f"The Dask scheduler '{address}' has no workers. Start some with `dask worker`."
            ) from None
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker:
            raise SimulationError(
                "Several Dask workers died on the same samples. See their logs, and check that "
                "each has this mcuflow, its simulator and enough memory."
            ) from None
