"""Rows from Python, requests and files, as batches of examples with typed columns and labels."""
