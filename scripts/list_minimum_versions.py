"""Print each dependency pinned to its lower bound in pyproject.toml, as a requirements file."""

import argparse
import tomllib
from pathlib import Path


def list_minimum_versions(extras: list[str], excluded: list[str]) -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *(project["optional-dependencies"][extra] for extra in extras)]
    bounds = dict(requirement.split(">=") for group in groups for requirement in group)
    return [f"{name}=={version}" for name, version in bounds.items() if name not in excluded]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extras", nargs="*", default=[])
    parser.add_argument("--exclude", nargs="*", default=[])
    options = parser.parse_args()
    print(*list_minimum_versions(options.extras, options.exclude), sep="\n")
