"""Writes exports, parses their requests, and opens them again."""
