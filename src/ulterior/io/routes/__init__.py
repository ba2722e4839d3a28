"""Networks, trips and demand."""
