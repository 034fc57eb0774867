"""Encoding of requests and decoding of responses for each model API, and prices. No I/O."""
