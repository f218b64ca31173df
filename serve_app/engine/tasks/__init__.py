"""What a row does with the model's hidden states: generate, score or classify."""
