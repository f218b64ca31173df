"""The engine that calls PEFT's own `generate` on padded groups. It is the reference."""
