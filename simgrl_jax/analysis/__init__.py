"""TID, saliency figures and reports. Reports import neither JAX nor OpenGL."""
