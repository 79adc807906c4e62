"""The simulator of each task family. `registry` lists them."""
