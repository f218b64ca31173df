"""What `peft-serve run` needs to start Ray and Serve from its own process."""
