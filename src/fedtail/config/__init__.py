"""The one validated configuration, and the layers that it is built from. Imports no torch."""
