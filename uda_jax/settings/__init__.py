"""Private. From a config to a run's checked `Settings`."""
