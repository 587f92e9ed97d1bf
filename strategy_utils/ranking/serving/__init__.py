"""Exports: writing one, parsing its requests, and opening one again."""
