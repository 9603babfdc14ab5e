"""Private. One file for each method, and the interface that they share."""
