"""Private. Pages and pictures for people: the report on a run, and the check of its data."""
