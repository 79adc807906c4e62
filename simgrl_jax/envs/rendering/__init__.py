"""OpenGL backends, cameras, textures and video compositing."""
