"""The web page that `cavia ui` serves."""
