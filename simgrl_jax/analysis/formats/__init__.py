"""A report's output formats. Each escapes users' strings, so that they remain text."""
