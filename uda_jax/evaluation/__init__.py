"""Private. Scores, validators and warnings, and the stored result of a finished run."""
