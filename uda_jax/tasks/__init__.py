"""Private. From a run's settings to its `Task`: the images, the starting weights, and the transformations of a task."""
