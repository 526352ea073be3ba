"""Rows from Python, requests and files become batches of ``Examples``.

``arguments`` reads what a caller passes, and ``opening`` reads files. Both leave a table's columns
to ``schema.infer_schema``.
"""
