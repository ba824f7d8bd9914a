"""Works out the shape of every tensor from the shapes of a model's inputs."""
