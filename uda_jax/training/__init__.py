"""Private. The training loop and its parts. Nothing here writes a file, or knows of other hosts."""
