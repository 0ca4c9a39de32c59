"""Tools that explain a wrong result."""
