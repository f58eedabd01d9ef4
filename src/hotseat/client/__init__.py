"""The client side of a gateway: its address, the reservation protocol, and `connect`."""
