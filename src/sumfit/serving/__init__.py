"""Many streams on one backbone: the store and the HTTP server."""
