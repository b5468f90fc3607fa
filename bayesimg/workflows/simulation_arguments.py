"""The arguments of every command's simulated example."""

from dataclasses import dataclass

from bayesimg.workflows.arguments import CommonArguments, describe


@dataclass(frozen=True, kw_only=True)
class SimulationArguments(CommonArguments):
    """The size and noise of a simulation. `None` leaves the choice to the example."""

    voxel_size: float | None = describe(
        "From 0.5 to 15. [default: typical of such data]",
        None,
        metavar="MM",
        minimum=0.5,
        maximum=15,
    )
    noise: float | None = describe(
        "In the data's units, where tissue is about 1000. [default: typical of such data]",
        None,
        metavar="SD",
        minimum=0.001,
        maximum=1000,
    )
