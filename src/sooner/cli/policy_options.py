"""The options that tune a policy, the same on a worker and in a simulation."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from sooner.scheduling.policies import Settings


def _weights(context: click.Context, option: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    try:
        short, middle, long = map(float, text.replace(",", ":").split(":"))
    except ValueError:
        raise click.BadParameter(f"give three numbers, such as 8:3:1, not {text!r}") from None
    return short, middle, long


def policy_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options, and pass them as `tuning`: a `Settings` whose policy is still the default.

    A command names its policy with `msgspec.structs.replace(tuning, policy=name)`.
    """

    @click.option(
        "--lane-share",
        type=float,
        metavar="SHARE",
        help="Slot time for a lane that waits behind higher ones; 0 is strict. [default: 0.1]",
    )
    @click.option(
        "--weights",
        callback=_weights,
        metavar="S:M:L",
        help="How `weighted` shares slot time among its tiers. [default: 8:3:1]",
    )
    @click.option(
        "--aging",
        type=float,
        metavar="SECONDS",
        help="The wait that moves a job up one level; 0 is never. "
        "[default: 5 for `tiers` and `weighted`, 0 for `static`]",
    )
    @wraps(command)
    def with_tuning(**options: Any) -> None:
        given = {name: options.pop(name) for name in ("lane_share", "weights", "aging")}
        tuning = Settings(**{name: value for name, value in given.items() if value is not None})
        command(tuning=tuning, **options)

    return with_tuning
