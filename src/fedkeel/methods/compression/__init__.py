"""Sending fewer bytes: compressors, and the stage that applies one to any method's exchanges."""
