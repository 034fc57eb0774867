"""The stages of the pipeline, one per module. `pipeline/core.py` puts them in order."""
