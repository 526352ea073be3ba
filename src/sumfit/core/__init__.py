"""The mathematics: NumPy and SciPy only, with no knowledge of files, flags or scikit-learn."""
