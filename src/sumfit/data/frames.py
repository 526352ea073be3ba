"""Importing this loads all that reading a caller's table needs, which includes Arrow."""

import sumfit.data.schema  # noqa: F401
