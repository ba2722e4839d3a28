"""Planning beside QuantEcon."""
