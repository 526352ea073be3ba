"""Frozen encoders from texts and images to embeddings. Their libraries load on first use."""
