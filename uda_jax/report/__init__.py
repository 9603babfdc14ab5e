"""Private. Pages and pictures for people: the report on a run, its label page, and the check of its data."""
