"""Grid studies, which read a TOML file and write a directory of results."""
