"""Studies of models: task streams, planning a budget, and plots."""
