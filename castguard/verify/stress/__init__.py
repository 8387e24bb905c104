"""Judge a converted graph on the stress inputs."""
