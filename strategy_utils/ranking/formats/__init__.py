"""Parsers: each turns the files of one format into `DocumentBlock`s of documents."""
