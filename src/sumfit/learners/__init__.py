"""The models, and their scikit-learn faces."""
