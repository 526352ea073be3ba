"""The immutable model, and every operation on it with its guards. Front ends only call these."""
