"""General-purpose utilities that depend on no other part of chipnode."""
