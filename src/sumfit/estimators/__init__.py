"""The Python interface: thin scikit-learn faces on the models and their operations."""
