"""`detproxy demo`: its simulated engine, and the comparison that it shows."""
