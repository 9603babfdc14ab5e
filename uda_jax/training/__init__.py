"""Private. The trainer. Start reading at `train.py`."""
