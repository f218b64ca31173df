"""Record a decode step, and run it again on new inputs."""
