"""The replay, which lives on the device and holds each frame once."""
