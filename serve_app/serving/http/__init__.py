"""The routes, who may call them, and their replies."""
