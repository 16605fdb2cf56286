"""Agreeing on a schema: what sites tell of their data, and the scaling that follows from it."""
