"""Private. The commands that examine a run or a machine without training it: `data`, `compile` and `check`."""
