"""The forward pass around a decoder: its batch, its ends, its adapters and its replays."""
