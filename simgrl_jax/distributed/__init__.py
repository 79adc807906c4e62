"""Device selection, communication between hosts, and the compilation cache."""
