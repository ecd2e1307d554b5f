"""The decoder with quantised weights, and the checkpoint formats that hold them."""
