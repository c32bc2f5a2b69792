"""The web page and the JSON service."""
