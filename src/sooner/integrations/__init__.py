"""Sooner inside other frameworks. Each package here needs the extra of the same name."""
