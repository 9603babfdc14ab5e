"""Private. A finished model: its file, its predictions and its exports."""
