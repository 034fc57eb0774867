"""The SQLite store, its history, the versioned file formats and their migrations."""
