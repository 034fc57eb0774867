"""The one path of a model request: its stages, and the adapters that feed them."""
