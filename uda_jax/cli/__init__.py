"""Private. The command line: its flags, and one file for each command."""
