"""Tables, embedding files and image folders, read in chunks."""
