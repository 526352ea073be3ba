"""Measuring models: reports, task streams and plots."""
