"""The tasks (fill, suggest, explain, verify), each a view of the engine's distributions."""
