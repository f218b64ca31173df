"""Images: the model's own towers read them outside the step, and the batch gets embeddings."""
