"""Finds, decodes, caches and augments the images of the user's own data and of the benchmarks. It is private."""
