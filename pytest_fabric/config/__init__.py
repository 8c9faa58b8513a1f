"""Turns YAML into a frozen `Target`: inheritance, node lists and the hardware catalogue."""
