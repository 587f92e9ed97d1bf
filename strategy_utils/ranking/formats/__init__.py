"""Holds the parsers, each of which turns the files of one format into `DocumentBlock`s."""
