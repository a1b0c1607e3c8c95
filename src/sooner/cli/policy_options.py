"""The options that tune a policy, the same on a worker and in a simulation."""

import click

from sooner.cli.common import bundled
from sooner.scheduling.policies import Settings

Weights = tuple[float, float, float]


def _weights(text: str) -> Weights:
    try:
        short, middle, long = map(float, text.replace(",", ":").split(":"))
    except ValueError:
        raise click.BadParameter(f"give three numbers, such as 8:3:1, not {text!r}") from None
    return short, middle, long


def _tuning(lane_share: float, weights: Weights | None, aging: float | None) -> Settings:
    return Settings(lane_share=lane_share, weights=weights or Settings().weights, aging=aging)


# The command gets `tuning`, a `Settings` in which it still has to replace the default policy.
policy_options = bundled(
    "tuning",
    _tuning,
    click.option(
        "--lane-share",
        default=Settings().lane_share,
        show_default=True,
        metavar="SHARE",
        help="Slot time for a lane that waits behind higher ones; 0 is strict.",
    ),
    click.option(
        "--weights",
        type=_weights,
        metavar="S:M:L",
        help="How `weighted` shares slot time among its tiers. [default: 8:3:1]",
    ),
    click.option(
        "--aging",
        type=float,
        metavar="SECONDS",
        help="The wait that moves a job up one level; 0 is never. "
        "[default: 5 for `tiers` and `weighted`, 0 for `static`]",
    ),
)
