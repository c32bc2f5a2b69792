"""Benchmarks and studies of itp."""

import argparse
import sys
from collections.abc import Sequence

from experiments import (
    app_latency,
    cluster,
    database,
    device_speed,
    encoder_speed,
    file_speed,
    frozen_ablations,
    keystrokes,
    network_bodies,
    pooling,
    release_speed,
    scale,
    service_load,
    stacking,
    suggest_latency,
    timing,
    verify_quality,
    vision_speed,
)
from experiments.bench import runner as bench_runner
from experiments.bench import summary
from experiments.study import report, runner
from itp import InputError

# A command module has a docstring, `add_arguments(parser)`, and `run_command(options)`, which returns the exit status.
COMMANDS = {
    "bench": bench_runner,
    "summary": summary,
    "pooling": pooling,
    "latency": suggest_latency,
    "verify": verify_quality,
    "keystrokes": keystrokes,
    "load": service_load,
    "timing": timing,
    "scale": scale,
    "release": release_speed,
    "read": file_speed,
    "cluster": cluster,
    "database": database,
    "encoders": encoder_speed,
    "bodies": network_bodies,
    "stacking": stacking,
    "ablations": frozen_ablations,
    "vision-speed": vision_speed,
    "devices": device_speed,
    "app": app_latency,
    "run": runner,
    "report": report,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        description = module.__doc__ or ""
        module.add_arguments(commands.add_parser(name, help=description.replace("%", "%%"), description=description))
    options = parser.parse_args(arguments)
    try:
        return COMMANDS[options.command].run_command(options)
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
