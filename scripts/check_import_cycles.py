"""Fail on a cycle between modules. import-linter compares siblings, so it misses a cycle through an `__init__`."""

from graphlib import TopologicalSorter

import grimp

graph = grimp.build_graph("itp", "synth", "experiments", cache_dir=None)
TopologicalSorter({module: graph.find_modules_directly_imported_by(module) for module in graph.modules}).prepare()
