"""Models for tasks that conflict (PMF-CL)."""
