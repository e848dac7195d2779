"""Who carries an exchange: compiled JAX or plain Python. Every engine runs the same method code."""
