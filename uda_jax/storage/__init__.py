"""Private. Paths on a disk or in a bucket, and writes that lose nothing."""
