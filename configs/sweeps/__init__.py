"""Sweeps for the papers' tables and sensitivity figures. Each module defines `get_config()` and `get_sweep()`."""
