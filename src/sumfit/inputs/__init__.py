"""What models are given: batches of rows, their labels, and the encoders that embed them."""
