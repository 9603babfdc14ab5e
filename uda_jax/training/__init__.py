"""Private. The one trainer: settings, state, step, loop, sharding and the workdir."""
