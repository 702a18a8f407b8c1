"""The bundled entry point. The only package that imports torch; always a subprocess."""
