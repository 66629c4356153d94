"""One short file per experiment. Each has a `get_config`."""
