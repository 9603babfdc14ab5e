"""Private. Benchmarks and users' folders, their caches, and augmentation."""
