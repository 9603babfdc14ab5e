"""The papers' tables and sensitivity figures. Each module has a `get_config()` and a `get_sweep()`."""
